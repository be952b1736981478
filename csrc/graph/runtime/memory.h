#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace singa {

constexpr int64_t kCacheLine = 64;

struct Pool;

// An owned range of the engine's memory, aligned to a cache line.
class Memory {
 public:
  using Release = void (*)(void* owner);

  Memory() = default;
  Memory(Memory&& other) noexcept { *this = std::move(other); }
  Memory& operator=(Memory&& other) noexcept;
  ~Memory() { reset(); }

  // Throws an OutOfMemory error when the limit or the system refuses.
  static Memory allocate(int64_t bytes);
  // The same, for the one arena that holds the running plan's temporaries. It has pages of its own,
  // so that values which stay never stand in the way of the next, larger one.
  static Memory allocate_arena(int64_t bytes);
  // A part of an arena, which is neither counted nor freed.
  static Memory borrow(char* data);
  // Takes over memory that someone else allocated. `release(owner)` frees it.
  static Memory adopt(void* data, int64_t bytes, Release release, void* owner);

  char* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  explicit operator bool() const { return data_ != nullptr; }
  void reset() noexcept {
    if (data_) give_back();
  }
  // False if it has guard bytes, and something has written to them.
  bool guards_are_intact() const;

 private:
  static Memory from(Pool& pool, int64_t bytes);
  void give_back() noexcept;

  char* data_ = nullptr;
  int64_t bytes_ = 0;
  Release release_ = nullptr;  // null if the owner is a pool
  void* owner_ = nullptr;
};

struct MemoryStats {
  int64_t allocated = 0;  // in use by values
  int64_t peak_allocated = 0;
  int64_t reserved = 0;  // in use, or kept by the pool or a cache
  int64_t peak_reserved = 0;
};

MemoryStats memory_stats();
void reset_peak_memory_stats();

// Allocations fail beyond the limit, which is a share of the machine's memory, and beyond the user's budget.
constexpr int64_t kNoBudget = INT64_MAX;
int64_t memory_limit();
void set_memory_limit(int64_t bytes);
int64_t memory_budget();
void set_memory_budget(int64_t bytes);
// How far the memory in use may rise, for work on blocks of this many bytes in all.
int64_t room_for(int64_t bytes);
// Such as "1.50 MiB".
std::string readable_bytes(double bytes);
// Throws the OutOfMemory error now if one allocation of this size could never be met.
void check_can_allocate(uint64_t bytes);
// Throws it if this many bytes more would pass the limit.
void check_room_for(int64_t bytes);

// While one lives, the limit does not apply to its thread. It is for work that must not stop halfway.
class LimitWaiver {
 public:
  explicit LimitWaiver(bool applies);
  LimitWaiver(const LimitWaiver&) = delete;
  ~LimitWaiver();

 private:
  const bool applies_;
};

// For tests: each later allocation on the host lies by itself, between guard bytes that read as NaN.
void use_guard_bytes(bool on);
// Whether any memory with damaged guard bytes has been freed since the last call.
bool freed_damaged_memory();

// Called after each flush: gives pages back once the pool holds far more than recent flushes needed.
void bound_memory_pool();
void empty_memory_pool();

}  // namespace singa
