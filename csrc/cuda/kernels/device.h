// All that the kernels use of CUDA. emulator/intrinsics.h has the same for the host.
//
// SINGA_KERNEL(name, Parameters) { ... } defines a kernel, whose body knows its parameters as `p`.
// All .cu files are one translation unit, so each keeps its helpers in a namespace of its own.
#pragma once

#include "cuda/kernels/check.h"
#include "cuda/kernels/threads.h"
#include "graph/math/elements.h"
#include "graph/math/reduce_ops.h"

#ifdef __CUDACC__

#define SINGA_DEVICE __device__ __forceinline__
#define SINGA_UNROLL _Pragma("unroll")
#define SINGA_NO_UNROLL _Pragma("unroll 1")
// Room for three blocks on a multiprocessor leaves each thread 80 registers, which no kernel exceeds.
#define SINGA_KERNEL(name, Parameters) \
  extern "C" __global__ void __launch_bounds__(kBlockThreads, 3) name(const __grid_constant__ Parameters p)

namespace singa::cuda {

SINGA_DEVICE int thread_index() { return threadIdx.x; }
SINGA_DEVICE int thread_count() { return blockDim.x; }
SINGA_DEVICE int64_t block_index() { return blockIdx.x; }
SINGA_DEVICE int64_t block_count() { return gridDim.x; }

SINGA_DEVICE void barrier() { __syncthreads(); }

template <class T>
SINGA_DEVICE T* shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

template <ReduceOp F, class T>
SINGA_DEVICE void reduce_atomically(T* to, T value) {
  using Bits = std::conditional_t<sizeof(T) == sizeof(unsigned), unsigned, unsigned long long>;
  Bits* const word = reinterpret_cast<Bits*>(to);
  if constexpr (F == ReduceOp::Sum && std::is_floating_point_v<T>) {
    atomicAdd(to, value);
  } else if constexpr (F == ReduceOp::Sum) {
    atomicAdd(word, static_cast<Bits>(value));
  } else {
    // A stale first look is harmless, because an extreme only ever moves one way.
    for (Bits seen = *static_cast<volatile Bits*>(word);;) {
      const Bits expected = seen;
      const Bits wanted = __builtin_bit_cast(Bits, combine<F>(__builtin_bit_cast(T, seen), value));
      if (wanted == expected || (seen = atomicCAS(word, expected, wanted)) == expected) return;
    }
  }
}

SINGA_DEVICE void set_bits_atomically(uint64_t* to, uint64_t bits) {
  atomicOr(reinterpret_cast<unsigned long long*>(to), bits);
}

}  // namespace singa::cuda

#else
#include "cuda/emulator/intrinsics.h"
#endif

namespace singa::cuda {

// Shares out the items from zero to `count` among the threads of the grid, neighbours to neighbours.
template <class Body>
SINGA_DEVICE void for_each_item(int64_t count, const Body& body) {
  const int64_t stride = block_count() * thread_count();
  for (int64_t item = block_index() * thread_count() + thread_index(); item < count; item += stride) body(item);
}

SINGA_DEVICE void report_wrong_index(const Check& check, int64_t index) {
  set_bits_atomically(&check.status->failed, uint64_t{1} << check.number);
  check.status->wrong_index[check.number] = index;
  *check.any_failed = 1;
}

// Calls body with a value of the compute type's C++ type.
template <class Body>
SINGA_DEVICE void with_compute_type(DType computed, const Body& body) {
  computed == DType::F32 ? body(float{}) : computed == DType::F64 ? body(double{}) : body(int64_t{});
}

// Returns the fastest digit of `index`, and leaves the others.
SINGA_DEVICE int64_t take_digit(int64_t& index, int64_t base) {
  const int64_t rest = static_cast<uint64_t>(index) / static_cast<uint64_t>(base);
  const int64_t digit = index - rest * base;
  index = rest;
  return digit;
}

// Neighbours in memory that move in one instruction. The address must be a multiple of the size.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  SINGA_DEVICE static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  SINGA_DEVICE void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
  SINGA_DEVICE T& operator[](int i) { return values[i]; }
  SINGA_DEVICE T operator[](int i) const { return values[i]; }

  // The pack of body(0), body(1), ...
  template <class Body>
  SINGA_DEVICE static Pack of(const Body& body) {
    Pack pack;
    SINGA_UNROLL
    for (int i = 0; i < N; ++i) pack[i] = body(i);
    return pack;
  }

  T values[N];
};

}  // namespace singa::cuda
