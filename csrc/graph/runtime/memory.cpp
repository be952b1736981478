#include "graph/runtime/memory.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "graph/runtime/caches.h"
#include "graph/runtime/engine.h"
#include "graph/runtime/guard_bytes.h"
#include "graph/runtime/page_pool.h"
#include "graph/support/dims.h"
#include "graph/support/error.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"
#include "graph/support/spin_lock.h"

namespace singa {

// Below this, malloc is quicker than the pool and keeps its pages just as well.
constexpr int64_t kSmallBytes = 32 << 10;
// A pool may keep what the largest of this many flushes needed, half as much again, and the slack.
// The window spans a training step that reads several values on its way.
constexpr size_t kRecentFlushes = 64;
constexpr int64_t kPoolSlack = 64 << 20;
// Moving a model to the device frees its host copy, whose pages malloc would keep beside ours. It is
// asked for them whenever the reserved peak has risen by this much, which a steady loop never does.
constexpr int64_t kHeapTrimBytes = 16 << 20;

struct Pool {
  PagePool pages;
  int64_t used = 0;
  std::array<int64_t, kRecentFlushes> recent_need{};
  size_t flush = 0;
  int64_t resident_after_trim = 0;

  void trim() {
    pages.trim();
    resident_after_trim = pages.resident_bytes();
  }

  void bound() {
    const int64_t resident = pages.resident_bytes();
    const int64_t need = resident > kPoolSlack ? std::ranges::max(recent_need) : 0;
    // What scattered live values pinned at the last trim is not worth another try until the pool changes.
    const bool changed = resident != resident_after_trim || flush == 0;
    if (changed && resident > need + need / 2 + kPoolSlack) trim();
    flush = (flush + 1) % kRecentFlushes;
    recent_need[flush] = used;
  }
};

namespace {

struct State {
  Pool values, arena;
  MemoryStats stats;
  int64_t limit = 0;  // until there is an engine
  std::atomic<int64_t> budget = kNoBudget;
  int64_t reserved_at_heap_trim = 0;

  int64_t most() const { return std::min<int64_t>(limit, budget); }

  int64_t reserved() const {
    return stats.allocated + (values.pages.resident_bytes() - values.used) +
           (arena.pages.resident_bytes() - arena.used);
  }

  // Free pages count against the budget too.
  void shed_pages() {
    for (Pool* pool : {&arena, &values}) {
      if (const int64_t excess = reserved() + cached_bytes() - most(); excess > 0) pool->pages.trim(excess);
    }
  }

  void count(int64_t bytes, Pool* pool = nullptr) {
    stats.allocated += bytes;
    if (pool) pool->recent_need[pool->flush] = std::max(pool->recent_need[pool->flush], pool->used += bytes);
    if (bytes > 0) shed_pages();
    stats.reserved = std::max(reserved(), engine().reserved());
    stats.peak_allocated = std::max(stats.peak_allocated, stats.allocated);
    stats.peak_reserved = std::max(stats.peak_reserved, stats.reserved + cached_bytes());
  }
};
State& state = never_destroyed<State>();
SpinLock& mutex = fork_safe_mutex<State, SpinLock>();
thread_local int waivers = 0;
std::atomic<bool> guards_allocations{false}, found_damage{false};

[[noreturn]] void out_of_memory(uint64_t bytes) {
  throw Error(Error::Kind::OutOfMemory, "singa out of memory. Tried to allocate " + readable_bytes(bytes) + ", with " +
                                            readable_bytes(state.stats.allocated) + " in use and a " +
                                            (state.budget < state.limit ? "budget" : "limit") + " of " +
                                            readable_bytes(state.most()) + ".");
}

// Needs the lock.
void check_limit(int64_t bytes) {
  if (bytes > state.most() - state.stats.allocated && waivers == 0) out_of_memory(bytes);
}

void release_guarded(void* owner) {
  if (!guard_bytes::are_intact(static_cast<char*>(owner))) found_damage = true;
  guard_bytes::release(static_cast<char*>(owner));
}

}  // namespace

std::string readable_bytes(double bytes) {
  const bool large = bytes >= (1 << 30);
  char text[40];
  std::snprintf(text, sizeof text, "%.2f %s", bytes / (large ? 1 << 30 : 1 << 20), large ? "GiB" : "MiB");
  return text;
}

Memory& Memory::operator=(Memory&& other) noexcept {
  reset();
  data_ = std::exchange(other.data_, nullptr);
  bytes_ = other.bytes_;
  release_ = other.release_;
  owner_ = other.owner_;
  return *this;
}

Memory Memory::from(Pool& pool, int64_t bytes) {
  std::unique_lock lock(mutex);
  check_limit(bytes);
  if (!engine().uses_host_memory()) {
    lock.unlock();  // it may wait
    if (char* const data = engine().allocate(bytes))
      return adopt(data, bytes, [](void* owner) { engine().release(static_cast<char*>(owner)); }, data);
    lock.lock();
    out_of_memory(bytes);
  }
  Memory memory;
  if (guards_allocations.load(std::memory_order_relaxed)) {
    memory.owner_ = memory.data_ = guard_bytes::allocate(bytes);
    memory.release_ = release_guarded;
  } else if (bytes < kSmallBytes) {
    // Aligned by hand, because aligned_alloc bypasses malloc's thread cache.
    memory.owner_ = std::malloc(bytes + kCacheLine);
    memory.data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(memory.owner_), kCacheLine));
    memory.release_ = std::free;
  } else {
    memory.owner_ = &pool;
    memory.data_ = pool.pages.allocate(bytes);
  }
  if (!memory) out_of_memory(bytes);
  memory.bytes_ = bytes;
  state.count(bytes, memory.release_ ? nullptr : &pool);
#ifdef __GLIBC__
  if (state.stats.reserved >= state.reserved_at_heap_trim + kHeapTrimBytes) {
    state.reserved_at_heap_trim = state.stats.reserved;
    malloc_trim(0);
  }
#endif
  return memory;
}

Memory Memory::allocate(int64_t bytes) { return from(state.values, bytes); }
Memory Memory::allocate_arena(int64_t bytes) { return from(state.arena, bytes); }

Memory Memory::borrow(char* data) {
  Memory memory;
  memory.data_ = data;
  return memory;
}

Memory Memory::adopt(void* data, int64_t bytes, Release release, void* owner) {
  Memory memory;
  memory.data_ = static_cast<char*>(data);
  memory.bytes_ = bytes;
  memory.release_ = release;
  memory.owner_ = owner;
  std::lock_guard lock(mutex);
  state.count(bytes);
  return memory;
}

bool Memory::guards_are_intact() const {
  return !data_ || release_ != release_guarded || guard_bytes::are_intact(data_);
}

void Memory::give_back() noexcept {
  char* const data = std::exchange(data_, nullptr);
  if (!owner_) return;
  if (release_) release_(owner_);
  Pool* const pool = release_ ? nullptr : static_cast<Pool*>(owner_);
  std::lock_guard lock(mutex);
  if (pool) pool->pages.release(data, bytes_);
  state.count(-bytes_, pool);
}

MemoryStats memory_stats() {
  std::lock_guard lock(mutex);
  state.count(0);
  MemoryStats stats = state.stats;
  stats.reserved += cached_bytes();
  return stats;
}

void reset_peak_memory_stats() {
  std::lock_guard lock(mutex);
  state.stats.peak_allocated = state.stats.allocated;
  state.stats.peak_reserved = state.stats.reserved + cached_bytes();
}

int64_t memory_limit() {
  std::lock_guard lock(mutex);
  return state.limit;
}

void set_memory_limit(int64_t bytes) {
  std::lock_guard lock(mutex);
  state.limit = bytes;
}

int64_t memory_budget() { return state.budget.load(std::memory_order_relaxed); }

void set_memory_budget(int64_t bytes) {
  std::lock_guard lock(mutex);
  state.budget = bytes;
  state.shed_pages();
}

int64_t room_for(int64_t bytes) {
  // What else holds the machine's memory is worth asking only for work that could come near it.
  constexpr int64_t kLargeBytes = 256 << 20;
  const int64_t left = bytes < kLargeBytes ? INT64_MAX : engine().capacity_left();
  std::lock_guard lock(mutex);
  return std::min(state.most(), left) - state.stats.allocated;
}

void check_can_allocate(uint64_t bytes) {
  if (bytes < kSmallBytes) return;
  std::lock_guard lock(mutex);
  if (bytes > static_cast<uint64_t>(state.most())) out_of_memory(bytes);
}

void check_room_for(int64_t bytes) {
  std::lock_guard lock(mutex);
  if (bytes > 0) check_limit(bytes);
}

LimitWaiver::LimitWaiver(bool applies) : applies_(applies) { waivers += applies_; }
LimitWaiver::~LimitWaiver() { waivers -= applies_; }

void use_guard_bytes(bool on) { guards_allocations = on; }
bool freed_damaged_memory() { return found_damage.exchange(false); }

void bound_memory_pool() {
  std::lock_guard lock(mutex);
  state.values.bound();
  state.arena.bound();
  state.count(0);
}

void empty_memory_pool() {
  engine().trim();
  std::lock_guard lock(mutex);
  state.values.trim();
  state.arena.trim();
  state.count(0);
}

}  // namespace singa
