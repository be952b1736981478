// Scalar functions for the table of rare formulas. Most are written once for float and double, over the functions of
// scalar_math.h, and so vectorise where those do. Each is within a few units in the last place.
#pragma once

#include <numbers>

#include "graph/math/scalar_math.h"

namespace singa::math {

template <class T>
constexpr T kInfinityOf = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNanOf = std::numeric_limits<T>::quiet_NaN();

// Division. An integer divisor of zero counts as one here, because the recorders check for it apart.

SINGA_INLINE int64_t trunc_divide(int64_t a, int64_t b) { return b == 0 ? a : b == -1 ? -a : a / b; }
SINGA_INLINE int64_t fmod(int64_t a, int64_t b) { return (b == 0) | (b == -1) ? 0 : a % b; }
SINGA_INLINE float fmod(float a, float b) { return std::fmod(a, b); }
SINGA_INLINE double fmod(double a, double b) { return std::fmod(a, b); }

template <class T>
SINGA_INLINE T trunc_divide(T a, T b) {
  return std::trunc(a / b);
}

// Whether near_fmod is exact, which it is when a float holds the quotient. For floats it needs a fused multiply-add.
template <class T>
SINGA_INLINE bool has_near_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    constexpr int64_t kExact = int64_t{1} << 52;
    return (a > -kExact) & (a < kExact) & (b > -kExact) & (b < kExact) & (b != 0);
  } else {
    return (std::fabs(a / b) < 1 / std::numeric_limits<T>::epsilon()) & (std::fabs(b) < kInfinityOf<T>);
  }
}

// fmod without a branch or a call.
template <class T>
SINGA_INLINE T near_fmod(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return a - b * static_cast<int64_t>(static_cast<double>(a) / static_cast<double>(b));
  } else {
    const T size = std::fabs(a), step = std::fabs(b);
    const T rest = madd(-std::trunc(size / step), step, size);
    return std::copysign(rest < 0 ? rest + step : rest, a);  // the quotient may have been rounded up
  }
}

// These two take `rest`, which is fmod(a, b), and round the quotient down as Python does.
template <class T>
SINGA_INLINE T remainder(T b, T rest) {
  return (rest != 0) & ((b < 0) != (rest < 0)) ? rest + b : rest;
}

template <bool is_near, class T>
SINGA_INLINE T floor_divide(T a, T b, T rest) {
  const T excess = (rest != 0) & ((b < 0) != (rest < 0)) ? 1 : 0;
  if constexpr (std::is_integral_v<T>) {
    return (is_near ? static_cast<T>(static_cast<double>(a) / static_cast<double>(b)) : trunc_divide(a, b)) - excess;
  } else {
    const T quotient = (a - rest) / b - excess, whole = std::floor(quotient);
    const T rounded = quotient - whole > T(0.5) ? whole + 1 : whole;
    return b == 0 ? a / b : quotient == 0 ? std::copysign(T(0), a / b) : rounded;
  }
}

// A count outside the type's width shifts every bit out. Narrow types are held sign-extended, so 64 does for all.
SINGA_INLINE int64_t shift_left(int64_t a, int64_t count) {
  return static_cast<uint64_t>(count) < 64 ? static_cast<int64_t>(static_cast<uint64_t>(a) << (count & 63)) : 0;
}
SINGA_INLINE int64_t shift_right(int64_t a, int64_t count) {
  return a >> (static_cast<uint64_t>(count) < 64 ? count : 63);
}

// Powers and logarithms. Floats go through double, so that a result which a float can hold comes out exactly.

SINGA_INLINE int64_t pow(int64_t a, int64_t b) {
  if (b < 0) return a == 1 ? 1 : a == -1 ? 1 - 2 * (b & 1) : 0;
  uint64_t result = 1;
  for (uint64_t square = a; b > 0; b >>= 1, square *= square) result *= b & 1 ? square : 1;
  return static_cast<int64_t>(result);
}

SINGA_INLINE double pow(double a, double b) { return std::pow(a, b); }

SINGA_INLINE float pow(float a, float b) {
  if constexpr (!kVectorisesDoubles) return std::pow(a, b);
  const float base = std::fabs(a);
  const float size = static_cast<float>(exp(b * log(static_cast<double>(base))));
  const float unless_one = (b == 0) | (a == 1) | ((a == -1) & (b == b)) ? 1 : size;
  const bool is_whole = std::trunc(b) == b, is_odd = is_whole & (std::trunc(b * 0.5f) != b * 0.5f);
  const bool is_complex = (a < 0) & (a > -kInfinity) & !is_whole;
  return is_complex ? kNanOf<float> : std::copysign(unless_one, is_odd ? a : 1.f);
}

// x * 2^n, for an integer n of up to twice the range of the exponents.
SINGA_INLINE double scaled_by_power_of_two(double x, double n) {
  const auto power = [](double m) { return double_from_bits(bits(m + (0x1.8p52 + 1023)) << 52); };
  const double half = std::trunc(n * 0.5);
  return x * power(half) * power(n - half);
}

SINGA_INLINE double exp2(double x) {
  const double bounded = min(max(x, -1100.), 1100.), n = std::nearbyint(bounded);
  return scaled_by_power_of_two(exp((bounded - n) * std::numbers::ln2), n);
}

SINGA_INLINE double log2(double x) {
  constexpr uint64_t kSqrtHalf = 0x3fe6a09e667f3bcd, kMantissa = (uint64_t{1} << 52) - 1;
  const bool subnormal = x < std::numeric_limits<double>::min();
  const uint64_t shifted = bits(subnormal ? x * 0x1p52 : x) + (bits(1.) - kSqrtHalf);
  const double n = double_from_bits(bits(0x1.8p52) | shifted >> 52) - (0x1.8p52 + 1023) - (subnormal ? 52 : 0);
  const bool is_plain = (x > 0) & (x < kInfinityOf<double>);
  const double near_one = double_from_bits((shifted & kMantissa) + kSqrtHalf);
  return madd(log(is_plain ? near_one : x), std::numbers::log2e, is_plain ? n : 0);
}

// A result within a unit in the last place of an integer is taken to be that, so that powers of ten are exact.
SINGA_INLINE double log10(double x) {
  if constexpr (!kVectorisesDoubles) return std::log10(x);
  constexpr double kLog10eLow = 1.098319650216765e-17;
  const double natural = log(x), rough = madd(natural, std::numbers::log10e, natural * kLog10eLow);
  const double n = std::nearbyint(rough);
  return std::fabs(rough - n) <= std::fabs(n) * 0x1p-52 ? n : rough;
}

SINGA_INLINE float exp2(float x) {
  const float bounded = min(max(x, -151.f), 129.f), whole = std::nearbyint(bounded);
  const int32_t n = static_cast<int32_t>(bits(whole + 0x1.8p23f) - bits(0x1.8p23f));
  const float near_one = exp_term((bounded - whole) * std::numbers::ln2_v<float>);
  return near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

SINGA_INLINE float log2(float x) { return static_cast<float>(log(static_cast<double>(x)) * std::numbers::log2e); }
SINGA_INLINE float log10(float x) { return static_cast<float>(log(static_cast<double>(x)) * std::numbers::log10e); }

template <class T>
SINGA_INLINE T log_add_exp(T a, T b) {
  return (a == b) & (std::fabs(a) == kInfinityOf<T>) ? a : max(a, b) + log1p(exp(-std::fabs(a - b)));
}

// Angles.

// The arc tangent of y / x, for 0 <= y <= x. Past tan(pi / 8) it is pi / 4 plus that of (y - x) / (y + x).
// The polynomials interpolate (atan(t) / t - 1) / t^2 at Chebyshev's nodes.
template <class T>
SINGA_INLINE T octant_angle(T y, T x) {
  const bool is_far = y > x * T(std::numbers::sqrt2 - 1);
  const T scale = x > 1 ? T(0.5) : T(1);  // keeps the sum finite
  const T t = (is_far ? (y - x) * scale : y) / (is_far ? y * scale + x * scale : x), z = t * t;
  T tail;
  if constexpr (std::is_same_v<T, float>) {
    tail = polynomial(z, -0.333333318f, 0.199995388f, -0.142638971f, 0.107430997f, -0.0644983522f);
  } else {
    tail = polynomial(z, -0.3333333333333333, 0.1999999999999548, -0.14285714284657894, 0.11111111014561013,
                      -0.09090904549884611, 0.07692182535116648, -0.06664502215671447, 0.058580687568615106,
                      -0.05085030492810941, 0.03921955253255129, -0.019162068915902577);
  }
  return madd(t * z, tail, t) + (is_far ? std::numbers::pi_v<T> / 4 : 0);
}

template <class T>
SINGA_INLINE T atan2(T y, T x) {
  constexpr T kPi = std::numbers::pi_v<T>;
  const T up = std::fabs(y), across = std::fabs(x), least = min(up, across), most = max(up, across);
  const T octant = most == 0 ? 0 : least == kInfinityOf<T> ? kPi / 4 : octant_angle(least, most);
  const T quadrant = up > across ? kPi / 2 - octant : octant;
  return std::copysign(std::copysign(T(1), x) < 0 ? kPi - quadrant : quadrant, y);
}

template <class T>
SINGA_INLINE T other_leg(T x) {
  return std::sqrt((1 - x) * (1 + x));
}

template <class T>
SINGA_INLINE T hypot(T a, T b) {
  // The scale is a power of two, so it costs no digits, and keeps the squares in range.
  constexpr T kLarge = std::is_same_v<T, float> ? 0x1p50 : 0x1p500, kStep = std::is_same_v<T, float> ? 0x1p90 : 0x1p600;
  const T most = max(std::fabs(a), std::fabs(b));
  const T scale = most > kLarge ? 1 / kStep : most < 1 / kLarge ? kStep : 1;
  const T x = a * scale, y = b * scale;
  const T length = std::sqrt(madd(x, x, y * y)) * (most > kLarge ? kStep : most < 1 / kLarge ? 1 / kStep : 1);
  return (std::fabs(a) == kInfinityOf<T>) | (std::fabs(b) == kInfinityOf<T>) ? kInfinityOf<T> : length;
}

// Hyperbolic functions. From 20 on, e^-x does not show beside e^x, which is then taken as a square so that it does not
// overflow before the result does.

template <class T>
SINGA_INLINE T sinh(T x) {
  const T size = std::fabs(x), e = expm1(size > 20 ? size / 2 : size);
  return std::copysign(size > 20 ? (e + 1) / 2 * (e + 1) : (e + e / (e + 1)) / 2, x);
}

template <class T>
SINGA_INLINE T cosh(T x) {
  const T size = std::fabs(x), e = exp(size > 20 ? size / 2 : size);
  return size > 20 ? e / 2 * e : (e + 1 / e) / 2;
}

// From here on, one does not show beside a square.
constexpr double kLargeLeg = 0x1p30;

template <class T>
SINGA_INLINE T asinh(T x) {
  const T size = std::fabs(x);
  const bool is_large = size > T(kLargeLeg);
  const T excess = is_large ? size - 1 : size + x * x / (1 + std::sqrt(madd(x, x, T(1))));
  return std::copysign(log1p(excess) + (is_large ? std::numbers::ln2_v<T> : 0), x);
}

template <class T>
SINGA_INLINE T acosh(T x) {
  const bool is_large = x > T(kLargeLeg);
  const T result = log1p(is_large ? x - 1 : x - 1 + std::sqrt((x - 1) * (x + 1)));
  return x < 1 ? kNanOf<T> : result + (is_large ? std::numbers::ln2_v<T> : 0);
}

template <class T>
SINGA_INLINE T atanh(T x) {
  const T size = std::fabs(x);
  return size > 1 ? kNanOf<T> : std::copysign(log1p(2 * size / (1 - size)) / 2, x);
}

}  // namespace singa::math
