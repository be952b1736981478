// Memory that a kernel needs only while it runs. How much that is depends on the threads and on the path that the
// kernel takes, so a plan learns it from its first run, and then has a place for it in the arena.
#pragma once

#include "graph/runtime/memory.h"

namespace singa {

// What a plan has set aside for one step. While it lives, its thread's Scratch objects are taken from it.
class ScratchRange {
 public:
  ScratchRange(char* data, int64_t bytes);
  ScratchRange(const ScratchRange&) = delete;
  ~ScratchRange();

  // The most that was in use at once, whether it fitted or not.
  int64_t needed() const { return needed_; }

 private:
  friend class Scratch;

  char* const data_;
  const int64_t bytes_;
  int64_t used_ = 0, needed_ = 0;
};

// These must end in the reverse of the order in which they were made. One that does not fit comes from the pool.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);  // none for zero
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (range_) range_->used_ = start_;
  }

  char* data() const { return memory_.data(); }
  explicit operator bool() const { return data() != nullptr; }

 private:
  ScratchRange* range_ = nullptr;
  int64_t start_ = 0;
  Memory memory_;
};

}  // namespace singa
