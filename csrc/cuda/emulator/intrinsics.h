// What kernels/device.h means when a kernel is compiled for the host. Threads take turns, so nothing needs to be
// atomic.
#pragma once

#include <cstdint>

#include "graph/math/reduce_ops.h"

#define SINGA_DEVICE SINGA_INLINE
#define SINGA_UNROLL _Pragma("GCC unroll 8")
#define SINGA_NO_UNROLL

#define SINGA_KERNEL(name, Parameters)                                          \
  static void name##_thread(const Parameters& p);                               \
  extern "C" [[gnu::visibility("default")]] void name(const void* parameters) { \
    name##_thread(*static_cast<const Parameters*>(parameters));                 \
  }                                                                             \
  static void name##_thread(const Parameters& p)

namespace singa::cuda {
namespace emulator {

struct Position {
  uint32_t thread, threads, block, blocks;
  void* shared;
};

// Of the thread whose turn it is.
extern Position position;

// Returns once all threads of the block have called it from the same line.
void wait_at(const char* file, int line);

}  // namespace emulator

SINGA_DEVICE int thread_index() { return emulator::position.thread; }
SINGA_DEVICE int thread_count() { return emulator::position.threads; }
SINGA_DEVICE int64_t block_index() { return emulator::position.block; }
SINGA_DEVICE int64_t block_count() { return emulator::position.blocks; }

SINGA_DEVICE void barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulator::wait_at(file, line);
}

template <class T>
SINGA_DEVICE T* shared_memory() {
  return static_cast<T*>(emulator::position.shared);
}

template <ReduceOp F, class T>
SINGA_DEVICE void reduce_atomically(T* to, T value) {
  *to = combine<F>(*to, value);
}

SINGA_DEVICE void set_bits_atomically(uint64_t* to, uint64_t bits) { *to |= bits; }

}  // namespace singa::cuda
