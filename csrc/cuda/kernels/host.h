// What the kernels' host sides share.
#pragma once

#include <algorithm>

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/threads.h"

namespace singa::cuda {

// Enough threads to hide the latency of memory on every multiprocessor.
inline int64_t busy_threads() { return int64_t{multiprocessors()} * 1024; }

// Kernels stride over what is left. A few waves of blocks even out the multiprocessors' loads.
inline int64_t capped_blocks(int64_t blocks) { return std::min(blocks, int64_t{multiprocessors()} * 64); }

// For a kernel that goes through its items with for_each_item.
template <class Parameters>
void launch_over(Function kernel, int64_t items, const Parameters& parameters) {
  if (items > 0) launch(kernel, capped_blocks(ceil_div(items, kBlockThreads)), kBlockThreads, parameters);
}

template <class T>
T* as(char* pointer) {
  return reinterpret_cast<T*>(pointer);
}

// A copy on the device.
template <class T>
Memory uploaded(const T* values, size_t count) {
  Memory memory = Memory::allocate(count * sizeof(T));
  upload(memory.data(), values, count * sizeof(T));
  return memory;
}

}  // namespace singa::cuda
