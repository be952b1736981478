// The steps from which the scalar functions are made, on the host and on a GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define SINGA_INLINE __host__ __device__ __forceinline__
#else
#define SINGA_INLINE [[gnu::always_inline]] inline
#endif

namespace singa::math {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

SINGA_INLINE uint32_t bits(float x) { return __builtin_bit_cast(uint32_t, x); }
SINGA_INLINE float from_bits(uint32_t x) { return __builtin_bit_cast(float, x); }
SINGA_INLINE uint64_t bits(double x) { return __builtin_bit_cast(uint64_t, x); }
SINGA_INLINE double double_from_bits(uint64_t x) { return __builtin_bit_cast(double, x); }

// a * b + c, rounded once where the processor can.
template <class T>
SINGA_INLINE T madd(T a, T b, T c) {
#if defined(__FMA__) || defined(__aarch64__) || defined(__CUDA_ARCH__)
  if constexpr (std::is_floating_point_v<T>) return std::fma(a, b, c);
#endif
  return a * b + c;
}

// The polynomial with these coefficients, the constant one first.
template <class T, class... Rest>
SINGA_INLINE T polynomial(T x, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return madd(polynomial(x, rest...), x, first);
  }
}

// These two carry a NaN through from either side.
template <class T>
SINGA_INLINE T max(T a, T b) {
  return (a < b) | (b != b) ? b : a;
}
template <class T>
SINGA_INLINE T min(T a, T b) {
  return (a > b) | (b != b) ? b : a;
}

}  // namespace singa::math
