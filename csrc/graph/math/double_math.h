// Elementary functions of doubles. With wide vectors they have no branches and no calls (but see `sin`), so loops
// over them vectorise; each is within two units in the last place.
#pragma once

#include "graph/math/arithmetic.h"

namespace singa::math {

// Up to this size, an angle is reduced exactly enough in double.
constexpr float kNearAngle = 0x1p20f;

#if defined(__CUDACC__) || !defined(__FMA__)

// A GPU's threads are scalar, and at the baseline's two lanes a series is no faster than the library's tables.
constexpr bool kVectorisesDoubles = false;

SINGA_INLINE double exp(double x) { return std::exp(x); }
SINGA_INLINE double expm1(double x) { return std::expm1(x); }
SINGA_INLINE double log(double x) { return std::log(x); }
SINGA_INLINE double log1p(double x) { return std::log1p(x); }
SINGA_INLINE double tanh(double x) { return std::tanh(x); }
SINGA_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
SINGA_INLINE double erf(double x) { return std::erf(x); }
SINGA_INLINE double sin(double x) { return std::sin(x); }
SINGA_INLINE double cos(double x) { return std::cos(x); }

#else

constexpr bool kVectorisesDoubles = true;

// Adding it rounds to an integer, which is left in the low bits. Only AVX-512 converts vectors of int64 directly.
constexpr double kDoubleRounder = 0x1.8p52;
constexpr int kMantissaBits = 52, kExponentBias = 1023;
// The product of the first with any exponent is exact.
constexpr double kLogTwoHigh = 0x1.62e42feep-1, kLogTwoLow = 0x1.a39ef35793c76p-33;

// A number with more digits than a double has.
struct TwoTerms {
  double head, tail;
};

// a + b and what its rounding lost. `a` must have no bit below b's last place.
SINGA_INLINE TwoTerms exact_sum(double a, double b) {
  const double sum = a + b;
  return {sum, b - (sum - a)};
}

// a / b, with one step of Newton's method that takes in b's tail.
SINGA_INLINE double quotient(double a, TwoTerms b) {
  const double inverse = 1 / b.head, rough = a * inverse;
  return madd(madd(-rough, b.tail, madd(-rough, b.head, a)), inverse, rough);
}

// For an integer n in the range of normal numbers.
SINGA_INLINE double power_of_two(double n) {
  return double_from_bits(bits(n + (kDoubleRounder + kExponentBias)) << kMantissaBits);
}

// e^x = 2^n * (1 + excess)
struct DoubleExponential {
  double n;
  TwoTerms excess;
};

SINGA_INLINE DoubleExponential split_exponential(double x) {
  const double n = madd(x, 1.4426950408889634, kDoubleRounder) - kDoubleRounder;
  const double head = madd(n, -kLogTwoHigh, x), low = n * -kLogTwoLow, r = head + low;
  const double even = polynomial(r * r, 1 / 2., 1 / 24., 1 / 720., 1 / 40320., 1 / 3628800., 1 / 479001600.);
  const double odd = polynomial(r * r, 1 / 6., 1 / 120., 1 / 5040., 1 / 362880., 1 / 39916800., 1 / 6227020800.);
  return {n, {head, madd(r * r, madd(odd, r, even), low)}};
}

SINGA_INLINE double exp(double x) {
  // Masked scores are common, and underflowing to zero by arithmetic takes a hundred cycles.
  const bool vanishes = x < -746;
  const auto [n, excess] = split_exponential(vanishes ? 0 : x > 710 ? 710 : x);
  // 2^n itself may be out of range, so it is applied in two steps.
  const double last_step = std::copysign(64., n);
  const double result = (1 + (excess.head + excess.tail)) * power_of_two(n - last_step) * power_of_two(last_step);
  return vanishes ? 0 : result;
}

// From here on, e^-x does not show beside one.
constexpr double kSaturatedExponent = 40;

// (e^x - 1) / 2, whose terms do not overflow before e^x does.
SINGA_INLINE double half_expm1(double x) {
  const auto [n, excess] = split_exponential(x);
  const double scale = power_of_two(n - 1);
  return madd(scale, excess.tail, madd(scale, excess.head, scale - 0.5));
}

SINGA_INLINE double expm1(double x) {
  const double result = 2 * half_expm1(x < -kSaturatedExponent ? -kSaturatedExponent : x > 710 ? 710 : x);
  return std::fabs(x) < 0x1p-54 ? x : result;
}

SINGA_INLINE double tanh(double x) {
  const double size = std::fabs(x);
  const double half = half_expm1(2 * size > kSaturatedExponent ? kSaturatedExponent : 2 * size);
  return std::copysign(size < 0x1p-28 ? size : quotient(half, exact_sum(1, half)), x);
}

SINGA_INLINE double sigmoid(double x) {
  const double e = exp(-std::fabs(x));
  return quotient(x < 0 ? e : 1, exact_sum(1, e));
}

// log(x) + addend, for an addend that is of the order of x's rounding.
SINGA_INLINE double log_plus(double x, double addend) {
  constexpr uint64_t kSqrtHalf = 0x3fe6a09e667f3bcd, kMantissa = (uint64_t{1} << kMantissaBits) - 1;
  const bool subnormal = x < std::numeric_limits<double>::min();
  const uint64_t shifted = bits(subnormal ? x * 0x1p52 : x) + (bits(1.) - kSqrtHalf);
  const double biased = double_from_bits(bits(kDoubleRounder) | shifted >> kMantissaBits) - kDoubleRounder;
  const double n = biased - (subnormal ? kExponentBias + 52. : kExponentBias + 0.);
  const double f = double_from_bits((shifted & kMantissa) + kSqrtHalf) - 1;
  // log(1 + f) = 2 atanh(s) = f - f^2 / 2 + s * (f^2 / 2 + tail)
  const double s = f / (f + 2), z = s * s, half_square = 0.5 * f * f;
  const double tail = z * madd(polynomial(z * z, 2 / 5., 2 / 9., 2 / 13., 2 / 17., 2 / 21.), z,
                               polynomial(z * z, 2 / 3., 2 / 7., 2 / 11., 2 / 15., 2 / 19.));
  const double small = madd(s, half_square + tail, madd(n, kLogTwoLow, addend));
  const double result = madd(n, kLogTwoHigh, f - (half_square - small));
  const double special = x == 0 ? -double{kInfinity} : x < 0 ? std::numeric_limits<double>::quiet_NaN() : x;
  return (x > 0) & (x < kInfinity) ? result : special;
}

SINGA_INLINE double log(double x) { return log_plus(x, 0); }

SINGA_INLINE double log1p(double x) {
  const TwoTerms sum = exact_sum(1, x);
  const double result = log_plus(sum.head, sum.tail / sum.head);
  return x == 0 ? x : result;
}

// The polynomials are least-squares fits at Chebyshev's nodes: of erf(x) / x - 1 in x^2 up to one, and from there
// of log(erfc(x)) in x - 1, weighted by erfc(x). From six on, erfc(x) does not show beside one.
SINGA_INLINE double erf(double x) {
  const double size = std::fabs(x);
  const double near =
      polynomial(x * x, 0.12837916709551256, -0.3761263890318347, 0.11283791670943219, -0.026866170643026575,
                 0.005223977605729017, -0.0008548325919650351, 0.00012055293465187195, -1.492471250893426e-05,
                 1.6447154860430853e-06, -1.6206608295934612e-07, 1.3712628546197462e-08, -7.783071541978582e-10);
  const double u = (size > 6 ? 6 : size) - 1;
  const double even =
      polynomial(u * u, -0.8431072563592646, 0.010033825191798285, 0.00023731656731689518, -2.7198768259861994e-05,
                 -2.1320383861971827e-06, 5.788550364171824e-08, 8.500724096690941e-09, 1.1894620520706966e-10);
  const double odd =
      polynomial(u * u, -0.04156109802694058, -0.0019779012674996043, 2.6296112044454942e-05, 9.671310812016055e-06,
                 2.0497698849340403e-07, -3.333189795126055e-08, -1.3156452767381596e-09, -4.846824534362848e-12);
  const auto [n, excess] =
      split_exponential(polynomial(u, -1.8496055099332482, -2.638967514234781, madd(odd, u, even)));
  const double far = madd(1 + (excess.head + excess.tail), -power_of_two(n), 1.);
  const double small = madd(size, near, size);
  return std::copysign(size < 1 ? small : far, x);
}

// sin(x + quarters * pi / 2), for a near angle.
template <int quarters>
SINGA_INLINE double near_sine(double x) {
  // These add up to pi / 2. The products of the first three with n are exact.
  constexpr double kParts[] = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};
  const double shifted = madd(x, 0.6366197723675814, kDoubleRounder), n = shifted - kDoubleRounder;
  const TwoTerms rough = exact_sum(madd(n, -kParts[0], x), n * -kParts[1]);
  const auto [r, lost] = exact_sum(rough.head, n * -kParts[2]);
  const double low = madd(n, -kParts[3], rough.tail + lost), z = r * r;
  const double odd = polynomial(z, -1 / 6., 1 / 120., -1 / 5040., 1 / 362880., -1 / 39916800., 1 / 6227020800.,
                                -1 / 1307674368000., 1 / 355687428096000.);
  const double even = polynomial(z, 1 / 24., -1 / 720., 1 / 40320., -1 / 3628800., 1 / 479001600., -1 / 87178291200.,
                                 1 / 20922789888000.);
  const TwoTerms parabola = exact_sum(1, -0.5 * z);
  const double sine = r + madd(r * z, odd, low * parabola.head);
  const double cosine = parabola.head + madd(z * z, even, madd(-r, low, parabola.tail));
  const uint64_t quadrant = bits(shifted) + quarters, is_odd = -(quadrant & 1);
  const double result = double_from_bits(((bits(cosine) & is_odd) | (bits(sine) & ~is_odd)) ^ quadrant >> 1 << 63);
  return quarters == 0 && x == 0 ? x : result;
}

// These two branch. A loop that knows its angles to be near calls near_sine instead.
SINGA_INLINE double sin(double x) { return std::fabs(x) <= kNearAngle ? near_sine<0>(x) : std::sin(x); }
SINGA_INLINE double cos(double x) { return std::fabs(x) <= kNearAngle ? near_sine<1>(x) : std::cos(x); }

#endif

}  // namespace singa::math
