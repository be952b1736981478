#include "graph/memory.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "graph/dims.h"
#include "graph/error.h"
#include "graph/fork.h"
#include "graph/page_pool.h"

namespace singa {
namespace {

// Below this, malloc is quicker than the pool and keeps its pages just as well.
constexpr int64_t kSmallBytes = 32 << 10;
constexpr int64_t kCacheLine = 64;
// The pool may keep what the largest of this many flushes needed, half as much again, and the slack.
// The window spans a training step that reads several values on its way.
constexpr size_t kRecentFlushes = 64;
constexpr int64_t kPoolSlack = 64 << 20;

struct State {
  PagePool pool;
  MemoryStats stats;
  int64_t pooled = 0;  // the part of stats.allocated that came from the pool
  int64_t limit = memory_capacity();
  std::array<int64_t, kRecentFlushes> recent_need{};
  size_t flush = 0;
  int64_t resident_after_trim = 0;

  void count(int64_t bytes, bool from_pool) {
    stats.allocated += bytes;
    if (from_pool) pooled += bytes;
    stats.reserved = stats.allocated - pooled + pool.resident_bytes();
    stats.peak_allocated = std::max(stats.peak_allocated, stats.allocated);
    stats.peak_reserved = std::max(stats.peak_reserved, stats.reserved);
    recent_need[flush] = std::max(recent_need[flush], pooled);
  }

  void trim() {
    pool.trim();
    resident_after_trim = pool.resident_bytes();
    count(0, false);
  }
};

// Never destroyed: tensors may be freed while the process exits.
State& state = *new State;
std::mutex& mutex = fork_safe_mutex<State>();

std::string readable(double bytes) {
  const bool large = bytes >= (1 << 30);
  char text[40];
  std::snprintf(text, sizeof text, "%.2f %s", bytes / (large ? 1 << 30 : 1 << 20), large ? "GiB" : "MiB");
  return text;
}

[[noreturn]] void out_of_memory(uint64_t bytes) {
  throw Error(Error::Kind::OutOfMemory, "singa out of memory. Tried to allocate " + readable(bytes) + ", with " +
                                            readable(state.stats.allocated) + " in use and a limit of " +
                                            readable(state.limit) + ".");
}

}  // namespace

Memory& Memory::operator=(Memory&& other) noexcept {
  reset();
  data_ = std::exchange(other.data_, nullptr);
  bytes_ = other.bytes_;
  release_ = other.release_;
  owner_ = other.owner_;
  return *this;
}

Memory Memory::allocate(int64_t bytes) {
  std::lock_guard lock(mutex);
  if (bytes > state.limit - state.stats.allocated) out_of_memory(bytes);
  Memory memory;
  if (bytes < kSmallBytes) {
    // Aligned by hand, because aligned_alloc bypasses malloc's thread cache.
    memory.owner_ = std::malloc(bytes + kCacheLine);
    memory.data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(memory.owner_), kCacheLine));
    memory.release_ = std::free;
  } else {
    memory.data_ = state.pool.allocate(bytes);
  }
  if (!memory) out_of_memory(bytes);
  memory.bytes_ = bytes;
  state.count(bytes, !memory.release_);
  return memory;
}

Memory Memory::adopt(void* data, int64_t bytes, Release release, void* owner) {
  Memory memory;
  memory.data_ = static_cast<char*>(data);
  memory.bytes_ = bytes;
  memory.release_ = release;
  memory.owner_ = owner;
  std::lock_guard lock(mutex);
  state.count(bytes, false);
  return memory;
}

void Memory::reset() {
  if (!data_) return;
  if (release_) release_(owner_);
  std::lock_guard lock(mutex);
  if (!release_) state.pool.release(data_, bytes_);
  state.count(-bytes_, !release_);
  data_ = nullptr;
}

MemoryStats memory_stats() {
  std::lock_guard lock(mutex);
  return state.stats;
}

void reset_peak_memory_stats() {
  std::lock_guard lock(mutex);
  state.stats.peak_allocated = state.stats.allocated;
  state.stats.peak_reserved = state.stats.reserved;
}

int64_t memory_capacity() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t cap = 0; std::ifstream(path) >> cap) bytes = std::min(bytes, cap);
  }
  return bytes;
}

int64_t memory_limit() {
  std::lock_guard lock(mutex);
  return state.limit;
}

void set_memory_limit(int64_t bytes) {
  std::lock_guard lock(mutex);
  state.limit = bytes;
}

void check_can_allocate(uint64_t bytes) {
  if (bytes < kSmallBytes) return;
  std::lock_guard lock(mutex);
  if (bytes > static_cast<uint64_t>(state.limit)) out_of_memory(bytes);
}

void bound_memory_pool() {
  std::lock_guard lock(mutex);
  const int64_t need = *std::max_element(state.recent_need.begin(), state.recent_need.end());
  const int64_t resident = state.pool.resident_bytes();
  // What scattered live values pinned at the last trim is not worth another try until the pool changes.
  const bool changed = resident != state.resident_after_trim || state.flush == 0;
  if (changed && resident > need + need / 2 + kPoolSlack) state.trim();
  state.flush = (state.flush + 1) % kRecentFlushes;
  state.recent_need[state.flush] = state.pooled;
}

void empty_memory_pool() {
  std::lock_guard lock(mutex);
  state.trim();
}

}  // namespace singa
