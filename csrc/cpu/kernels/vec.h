// The thin vector type over which each kernel is written once. SINGA_ISA names the namespace.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "graph/math/elements.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace singa::cpu::SINGA_ISA {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T>
constexpr int kWidthOf = kWidth * sizeof(float) / sizeof(T);

constexpr int64_t kLineBytes = 64;
template <class T>
constexpr int64_t kLineOf = kLineBytes / sizeof(T);
constexpr int64_t kLineFloats = kLineOf<float>;

// Into the second-level cache. Without the asm, GCC drops calls to a function that only prefetches.
SINGA_INLINE void prefetch_far(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// Asks for a run of memory a little at a time.
class Lookahead {
 public:
  Lookahead(const float* data, int64_t count) : next_(data), wanted_(data), end_(data + count) {}

  SINGA_INLINE void advance(int64_t count) {
    for (wanted_ = std::min(wanted_ + count, end_); next_ < wanted_; next_ += kLineFloats) prefetch_far(next_);
  }

 private:
  const float *next_, *wanted_, *end_;
};

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kWidth * sizeof(float))));
};
template <class T>
using Vector = typename VectorOf<T>::type;
using Vec = Vector<float>;
using IntVec = Vector<int32_t>;
// One integer for each lane of a vector of T.
template <class T>
using LaneInteger = std::conditional_t<sizeof(T) == sizeof(int32_t), int32_t, int64_t>;

template <class T>
SINGA_INLINE Vector<T> load(const T* from) {
  Vector<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
SINGA_INLINE void store(T* to, Vector<T> v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T>
SINGA_INLINE Vector<T> broadcast(T x) {
  return x - Vector<T>{};
}

// For vectors of floats or of doubles.
template <class V>
SINGA_INLINE V madd(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec>) {
    return _mm512_fmadd_ps(a, b, c);
  } else {
    return _mm512_fmadd_pd(a, b, c);
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec>) {
    return _mm256_fmadd_ps(a, b, c);
  } else {
    return _mm256_fmadd_pd(a, b, c);
  }
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec>) {
    return vfmaq_f32(c, a, b);
  } else {
    return vfmaq_f64(c, a, b);
  }
#else
  return a * b + c;
#endif
}

// Lane i is the lane of a, or beyond those of b, that `pick(i)` names.
template <class T, auto pick>
SINGA_INLINE Vector<T> shuffle(Vector<T> a, Vector<T> b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, pick(I)...);
#else
    return __builtin_shuffle(a, b, Vector<LaneInteger<T>>{pick(I)...});
#endif
  }(std::make_integer_sequence<int, kWidthOf<T>>());
}

// 0, 1, 2, ... in the lanes of a vector of T.
template <class T>
SINGA_INLINE Vector<LaneInteger<T>> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vector<LaneInteger<T>>{I...};
  }(std::make_integer_sequence<int, kWidthOf<T>>());
}

// The first `count` lanes, or all of them if there are fewer. Memory beyond is never touched.
template <class T>
class LanesOf {
 public:
  SINGA_INLINE explicit LanesOf(int64_t count) : count_(count < kAll ? static_cast<int>(count) : kAll) {}

  int count() const { return count_; }

#if defined(__AVX512F__)
  SINGA_INLINE Vector<T> load(const T* from) const {
    return reinterpret_cast<Vector<T>>(_mm512_maskz_loadu_ps(mask(), from));
  }
  SINGA_INLINE void store(T* to, Vector<T> v) const { _mm512_mask_storeu_ps(to, mask(), reinterpret_cast<__m512>(v)); }

 private:
  SINGA_INLINE __mmask16 mask() const { return static_cast<__mmask16>((1u << words()) - 1); }
#elif defined(__AVX2__)
  SINGA_INLINE Vector<T> load(const T* from) const {
    if (count_ == kAll) return SINGA_ISA::load(from);
    if constexpr (std::is_same_v<T, float>) {
      return _mm256_maskload_ps(from, mask());
    } else {
      return _mm256_maskload_pd(from, mask());
    }
  }
  SINGA_INLINE void store(T* to, Vector<T> v) const {
    if (count_ == kAll) return SINGA_ISA::store(to, v);
    // In pieces, because AMD's masked store takes tens of cycles.
    __m128 rest = _mm256_castps256_ps128(reinterpret_cast<__m256>(v));
    if (words() & 4) {
      std::memcpy(to, &rest, 4 * sizeof(float));
      rest = _mm256_extractf128_ps(reinterpret_cast<__m256>(v), 1);
      to += kAll / 2;
    }
    if (words() & 2) {
      std::memcpy(to, &rest, 2 * sizeof(float));
      rest = _mm_movehl_ps(rest, rest);
      to += kAll / 4;
    }
    if (words() & 1) std::memcpy(to, &rest, sizeof(float));
  }

 private:
  SINGA_INLINE __m256i mask() const { return reinterpret_cast<__m256i>(lane_numbers<float>() < words()); }
#else
  SINGA_INLINE Vector<T> load(const T* from) const {
    if (count_ == kAll) return SINGA_ISA::load(from);
    if constexpr (std::is_same_v<T, float>) {
      return Vec{from[0], count_ > 1 ? from[1] : 0, count_ > 2 ? from[2] : 0, 0};
    } else {
      return Vector<T>{from[0], 0};
    }
  }
  SINGA_INLINE void store(T* to, Vector<T> v) const {
    if (count_ == kAll) return SINGA_ISA::store(to, v);
    for (int i = 0; i < count_; ++i) to[i] = v[i];
  }

 private:
#endif
  static constexpr int kAll = kWidthOf<T>;

  // The same bytes, counted as floats.
  SINGA_INLINE int words() const { return count_ * (kWidth / kAll); }

  int count_;
};
using Lanes = LanesOf<float>;

// Calls body(first, lanes) for each vector of `count` elements. The whole ones are compiled without masks.
template <class T = float, class Body>
SINGA_INLINE void for_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kWidthOf<T> <= count; i += kWidthOf<T>) body(i, LanesOf<T>(kWidthOf<T>));
  if (i < count) body(i, LanesOf<T>(count - i));
}

// Loads elements of type E, as its compute type, which is float for bytes.
template <class E, class T>
SINGA_INLINE Vector<T> load_widened(const T* from, LanesOf<T> lanes) {
  return lanes.load(from);
}

template <class E>
SINGA_INLINE Vec load_widened(const uint16_t* from, Lanes lanes) {
#if defined(__AVX512F__)
  if (lanes.count() == kWidth) {
    const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    if constexpr (std::is_same_v<E, elements::Half>) return _mm512_maskz_cvtph_ps(0xffff, narrow);
    return reinterpret_cast<Vec>(reinterpret_cast<IntVec>(_mm512_maskz_cvtepu16_epi32(0xffff, narrow)) << 16);
  }
#elif defined(__AVX2__)
  if (lanes.count() == kWidth) {
    const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<E, elements::Half>) return _mm256_cvtph_ps(narrow);
    return reinterpret_cast<Vec>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
  }
#elif defined(__aarch64__)
  if (lanes.count() == kWidth) {
    if constexpr (std::is_same_v<E, elements::Half>) return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
  }
#endif
  float wide[kWidth] = {};
  for (int l = 0; l < lanes.count(); ++l) wide[l] = E::widen(from[l]);
  return load(wide);
}

template <class E, class Byte>
  requires(sizeof(Byte) == 1)
SINGA_INLINE Vec load_widened(const Byte* from, Lanes lanes) {
#if defined(__AVX512F__)
  if (lanes.count() == kWidth) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    const __m512i wide =
        std::is_signed_v<Byte> ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes) : _mm512_maskz_cvtepu8_epi32(0xffff, bytes);
    return __builtin_convertvector(reinterpret_cast<IntVec>(wide), Vec);
  }
#elif defined(__AVX2__)
  if (lanes.count() == kWidth) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    return _mm256_cvtepi32_ps(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  }
#elif defined(__aarch64__)
  if (lanes.count() == kWidth) {
    uint32_t word;
    std::memcpy(&word, from, sizeof word);
    const uint8x8_t bytes = vcreate_u8(word);
    const int16x8_t wide =
        std::is_signed_v<Byte> ? vmovl_s8(vreinterpret_s8_u8(bytes)) : vreinterpretq_s16_u16(vmovl_u8(bytes));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide)));
  }
#endif
  float wide[kWidth] = {};
  for (int l = 0; l < lanes.count(); ++l) wide[l] = from[l];
  return load(wide);
}

// A function of math/ in each lane. The compiler turns the loop back into vector instructions.
template <class Function>
SINGA_INLINE Vec each_lane(Vec v, const Function& function) {
  float lanes[kWidth];
  store(lanes, v);
#pragma omp simd
  for (int l = 0; l < kWidth; ++l) lanes[l] = function(lanes[l]);
  return load(lanes);
}

SINGA_INLINE void copy_floats(float* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) store(to + i, load(from + i));
  if (const Lanes tail(count - i); i < count) tail.store(to + i, tail.load(from + i));
}

template <class T, int kHalf>
constexpr int interleaved_lane(int lane) {
  return kHalf * kWidthOf<T> / 2 + lane / 2 + lane % 2 * kWidthOf<T>;
}

// Lanes of a and b in turn, from the lower or the upper half of each.
template <class T, int kHalf>
SINGA_INLINE Vector<T> interleave(Vector<T> a, Vector<T> b) {
  return shuffle<T, interleaved_lane<T, kHalf>>(a, b);
}

// As `transpose`, for at most one vector's worth each way.
template <class T>
SINGA_INLINE void transpose_square(T* to, int64_t to_stride, const T* from, int64_t from_stride, LanesOf<T> down,
                                   LanesOf<T> across) {
  constexpr int kSide = kWidthOf<T>;
  Vector<T> v[kSide], next[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) v[i] = i < across.count() ? down.load(from + i * from_stride) : Vector<T>{};
#pragma GCC unroll 4
  for (int stage = 1; stage < kSide; stage *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      next[2 * i] = interleave<T, 0>(v[i], v[i + kSide / 2]);
      next[2 * i + 1] = interleave<T, 1>(v[i], v[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) v[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    if (i < down.count()) across.store(to + i * to_stride, v[i]);
  }
}

// to[r * to_stride + c] = from[c * from_stride + r]
template <class T>
void transpose(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t rows, int64_t columns) {
  constexpr int kSide = kWidthOf<T>;
  for (int64_t c = 0; c < columns; c += kSide) {
    int64_t r = 0;
    // Whole squares are compiled without masks or branches.
    for (const LanesOf<T> all(kSide); c + kSide <= columns && r + kSide <= rows; r += kSide)
      transpose_square(to + r * to_stride + c, to_stride, from + c * from_stride + r, from_stride, all, all);
    for (; r < rows; r += kSide) {
      transpose_square(to + r * to_stride + c, to_stride, from + c * from_stride + r, from_stride, LanesOf<T>(rows - r),
                       LanesOf<T>(columns - c));
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
