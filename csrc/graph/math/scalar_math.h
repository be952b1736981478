// Scalar functions for the formula table. The float forms have no branches and no calls (but see `sin`),
// so loops over them vectorise; each is within a few units in the last place. The double forms are in double_math.h.
#pragma once

#include "graph/math/arithmetic.h"
#include "graph/math/double_math.h"

namespace singa::math {

// e^x = 2^n * (1 + excess)
struct Exponential {
  int32_t n;
  float excess;
};

SINGA_INLINE Exponential split_exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;                              // adding it leaves an integer in the low bits
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461833e-5f;  // n * kLn2High is exact
  const float shifted = madd(x, 1.44269504f, kRounder);
  const float n = shifted - kRounder;
  const float r = madd(n, -kLn2Low, madd(n, -kLn2High, x));
  const float tail = polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  return {static_cast<int32_t>(bits(shifted) - bits(kRounder)), madd(r * r, tail, r)};
}

SINGA_INLINE float power_of_two(int32_t n) { return from_bits(static_cast<uint32_t>(n + 127) << 23); }

SINGA_INLINE float exp(float x) {
  // Masked scores are common, and underflowing to zero by arithmetic takes a hundred cycles.
  const bool vanishes = x < -104.f;
  const auto [n, excess] = split_exponential(vanishes ? 0.f : x > 89.f ? 89.f : x);
  const float result = (1 + excess) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  return vanishes ? 0.f : result;
}

// A cheaper e^x for x up to 88. Below 10^-38 it gives zero, which cannot show beside a term of one.
SINGA_INLINE float exp_term(float x) {
  const auto [n, excess] = split_exponential(x < -88.f ? -88.f : x);
  return madd(excess, power_of_two(n), power_of_two(n));
}

SINGA_INLINE double exp_term(double x) { return exp(x); }

// e^x - 1 for x up to 88.
SINGA_INLINE float expm1_below_overflow(float x) {
  const auto [n, excess] = split_exponential(x < -20.f ? -20.f : x);
  const float scale = power_of_two(n);
  return madd(scale, excess, scale - 1);
}

SINGA_INLINE float expm1(float x) { return x > 20.f ? exp(x) : x == 0 ? x : expm1_below_overflow(x); }

SINGA_INLINE float log(float x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const bool subnormal = x < std::numeric_limits<float>::min();
  const uint32_t shifted = bits(subnormal ? x * 0x1p23f : x) - kSqrtHalf;
  const float n = static_cast<float>((static_cast<int32_t>(shifted) >> 23) - (subnormal ? 23 : 0));
  const float f = from_bits((shifted & 0x7fffff) + kSqrtHalf) - 1;
  const float s = f / (f + 2);  // log(1 + f) = 2 atanh(s) = f - s * (f - tail)
  const float tail = s * s * polynomial(s * s, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const float result = madd(n, 0.693147181f, madd(s, tail - f, f));
  const float special = x == 0 ? -kInfinity : x < 0 ? std::numeric_limits<float>::quiet_NaN() : x;
  return (x > 0) & (x < kInfinity) ? result : special;
}

SINGA_INLINE float log1p(float x) {
  const float sum = 1 + x;  // the quotient below undoes the rounding of this sum
  return (sum == 1) | (x == kInfinity) ? x : log(sum) * (x / (sum - 1));
}

SINGA_INLINE float tanh(float x) {
  const float e = expm1_below_overflow(-2 * std::fabs(x));
  return std::copysign(e / (e + 2), x);
}

// erfc(x) e^(x^2) for x from zero on: formula 7.1.26 of Abramowitz and Stegun.
SINGA_INLINE float scaled_erfc(float x) {
  const float t = 1 / madd(x, 0.3275911f, 1.f);
  return t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
}

// Near zero, the Taylor series.
SINGA_INLINE float erf(float x) {
  const float near = 1.12837917f * x *
                     polynomial(x * x, 1.f, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f, 1 / 9360.f,
                                -1 / 75600.f, 1 / 685440.f);
  return std::fabs(x) < 0.8f ? near : std::copysign(1 - scaled_erfc(std::fabs(x)) * exp_term(-x * x), x);
}

// sin(x + quarters * pi / 2), for a near angle.
template <int quarters>
SINGA_INLINE float near_sine(float x) {
  constexpr float kRounder = 0x1.8p23f;
  constexpr double kPiHigh = 0x1.921fb544p1;
  constexpr double kPiLow = 0x1.0b4611a626331p-33;  // n * kPiHigh is exact
  const float shifted = madd(x, 0.318309886f, quarters * 0.5f) + kRounder;
  const double n = (shifted - kRounder) - quarters * 0.5f;
  const double r = x - n * kPiHigh - n * kPiLow;
  const double sine =
      r * polynomial(r * r, 1., -1 / 6., 1 / 120., -1 / 5040., 1 / 362880., -1 / 39916800., 1 / 6227020800.);
  return from_bits(bits(static_cast<float>(sine)) ^ bits(shifted) << 31);
}

// These two branch. A loop that knows its angles to be near calls near_sine instead.
SINGA_INLINE float sin(float x) { return std::fabs(x) <= kNearAngle ? near_sine<0>(x) : std::sin(x); }
SINGA_INLINE float cos(float x) { return std::fabs(x) <= kNearAngle ? near_sine<1>(x) : std::cos(x); }

SINGA_INLINE float sigmoid(float x) {
  const float e = exp_term(-std::fabs(x));
  return (x < 0 ? e : 1) / (1 + e);
}

template <class T>
SINGA_INLINE T softplus(T x) {
  return log1p(exp(x));
}

// tanh(softplus(x)) as a ratio of polynomials in e^x, and its derivative.
template <class T>
SINGA_INLINE T mish_gate(T x) {
  const T e = exp(x > 20 ? T(20) : x), n = e * (e + 2);
  return n / (n + 2);
}

template <class T>
SINGA_INLINE T mish_gate_slope(T x) {
  const T gate = mish_gate(x);
  return sigmoid(x) * (1 - gate * gate);
}

// Beyond 8, the tails are taken as zero, so that no product of them is subnormal.
SINGA_INLINE float bell(float x) { return exp_term(std::fabs(x) > 8 ? -kInfinity : -0.5f * x * x); }
SINGA_INLINE double bell(double x) { return exp(-0.5 * x * x); }

SINGA_INLINE float normal_cdf(float x) {
  const float tail = 0.5f * scaled_erfc(std::fabs(x) * 0.707106781f) * bell(x);
  return x < 0 ? tail : 1 - tail;
}

SINGA_INLINE double normal_cdf(double x) { return 0.5 * (1 + erf(x * 0.70710678118654752)); }

template <class T>
SINGA_INLINE T normal_pdf(T x) {
  return T(0.39894228040143268) * bell(x);
}

// The tanh approximation of the normal distribution function, and its derivative.
constexpr double kGeluScale = 0.79788456080286536;
constexpr double kGeluCubic = 0.044715;

template <class T>
SINGA_INLINE T tanh_cdf(T x) {
  return T(0.5) * (1 + tanh(T(kGeluScale) * (x + T(kGeluCubic) * x * x * x)));
}

template <class T>
SINGA_INLINE T tanh_pdf(T x) {
  const T cdf = tanh_cdf(x);
  return 2 * cdf * (1 - cdf) * T(kGeluScale) * (1 + T(3 * kGeluCubic) * x * x);
}

// The 16-bit conversions keep a NaN's payload, so that a copy through float keeps every bit.
SINGA_INLINE float half_to_float(uint16_t half) {
  const uint32_t size = half & 0x7fffu;
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000u : 0x38000000u);
  const uint32_t subnormal = bits(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24f);
  return from_bits((size < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
}

SINGA_INLINE uint16_t float_to_half(float x) {
  const uint32_t size = bits(x) & 0x7fffffffu;
  const uint32_t normal = (size - 0x38000000u + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t subnormal = bits(from_bits(size) + 0.5f) - bits(0.5f);  // the addition rounds
  const uint32_t finite = size < 0x38800000u ? subnormal : normal;
  const uint32_t nan = 0x7c00 | (size & 0x7fe000 ? size >> 13 & 0x3ff : 0x200);
  const uint32_t result = size > 0x7f800000u ? nan : size >= 0x47800000u ? 0x7c00 : finite;
  return static_cast<uint16_t>(result | (bits(x) >> 16 & 0x8000));
}

SINGA_INLINE float bfloat_to_float(uint16_t x) { return from_bits(uint32_t{x} << 16); }

SINGA_INLINE uint16_t float_to_bfloat(float x) {
  const uint32_t nan = bits(x) >> 16 | (bits(x) & 0x7f0000 ? 0 : 0x40);
  return static_cast<uint16_t>(x != x ? nan : (bits(x) + 0x7fff + (bits(x) >> 16 & 1)) >> 16);
}

}  // namespace singa::math
