// Converts between float32 and the 16-bit floats of the `fp16` and `bf16` modes, with the scale applied in the same
// pass. Rounding is to the nearest even, as in torch's casts.
#include <algorithm>
#include <bit>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#define SINGA_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define SINGA_VECTORIZED
#endif
#define SINGA_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr uint16_t kBfloatNan = 0x7fc0;

SINGA_VECTORIZED void to_bfloat(const float* values, int64_t count, float factor, uint16_t* encoded) {
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i] * factor);
    const bool is_nan = (bits & INT32_MAX) > 0x7f800000;
    encoded[i] = is_nan ? kBfloatNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

SINGA_VECTORIZED void from_bfloat(const uint16_t* encoded, int64_t count, float factor, bool adds, float* values) {
  for (int64_t i = 0; i < count; ++i) {
    const float value = std::bit_cast<float>(uint32_t{encoded[i]} << 16) * factor;
    values[i] = adds ? values[i] + value : value;
  }
}

#if defined(__x86_64__)
// The compiler does not vectorize these conversions. Each returns how many elements it has done.
__attribute__((target("avx,f16c"))) int64_t to_half_f16c(const float* values, int64_t count, float factor,
                                                         uint16_t* encoded) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i narrow = _mm256_cvtps_ph(_mm256_loadu_ps(values + i) * factor, _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(encoded + i), narrow);
  }
  return i;
}

__attribute__((target("avx,f16c"))) int64_t from_half_f16c(const uint16_t* encoded, int64_t count, float factor,
                                                           bool adds, float* values) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m256 wide = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(encoded + i))) * factor;
    _mm256_storeu_ps(values + i, adds ? _mm256_loadu_ps(values + i) + wide : wide);
  }
  return i;
}

using Half = _Float16;
#else
using Half = __fp16;  // on Arm, g++ 12 has no _Float16 in C++
#endif

void to_half(const float* values, int64_t count, float factor, uint16_t* encoded) {
  int64_t i = 0;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("f16c")) i = to_half_f16c(values, count, factor, encoded);
#endif
  for (; i < count; ++i) encoded[i] = std::bit_cast<uint16_t>(static_cast<Half>(values[i] * factor));
}

void from_half(const uint16_t* encoded, int64_t count, float factor, bool adds, float* values) {
  int64_t i = 0;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("f16c")) i = from_half_f16c(encoded, count, factor, adds, values);
#endif
  for (; i < count; ++i) {
    const float value = static_cast<float>(std::bit_cast<Half>(encoded[i])) * factor;
    values[i] = adds ? values[i] + value : value;
  }
}

SINGA_VECTORIZED float largest(const float* values, int64_t count) {
  int32_t most = 0;  // magnitudes are compared by their bits, which puts NaN above all numbers
  for (int64_t i = 0; i < count; ++i) most = std::max(most, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  return std::bit_cast<float>(most);
}

}  // namespace

// The largest magnitude, or NaN if there is one.
SINGA_EXPORT float singa_largest(const float* values, int64_t count) { return largest(values, count); }

// Encodes `values * factor`.
SINGA_EXPORT void singa_narrow(const float* values, int64_t count, float factor, bool bfloat, uint16_t* encoded) {
  (bfloat ? to_bfloat : to_half)(values, count, factor, encoded);
}

// Sets `values` to the decoded ones times `factor`, or with `adds`, adds that to them.
SINGA_EXPORT void singa_widen(const uint16_t* encoded, int64_t count, float factor, bool bfloat, bool adds,
                              float* values) {
  (bfloat ? from_bfloat : from_half)(encoded, count, factor, adds, values);
}
