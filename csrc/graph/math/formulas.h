// Every elementwise operation, as one scalar formula of up to four arguments a, b, c, d of type T.
// The second column says for which T it exists: Real (float, double), Integer (int64) or Any.
#pragma once

#include <cstdint>

#include "graph/math/rare_formulas.h"

// clang-format off
#define SINGA_FORMULAS(ROW) \
  ROW(Add,                 Any,     a + b) \
  ROW(Sub,                 Any,     a - b) \
  ROW(AddScaled,           Any,     math::madd(b, c, a)) \
  ROW(SubScaled,           Any,     math::madd(b, T(-c), a)) \
  ROW(ReverseSubScaled,    Any,     math::madd(a, T(-c), b)) \
  ROW(Mul,                 Any,     a * b) \
  ROW(Div,                 Real,    a / b) \
  ROW(AddMul,              Any,     a + d * b * c) \
  ROW(AddDiv,              Real,    a + d * b / c) \
  ROW(Lerp,                Real,    std::abs(c) < T(0.5) ? math::madd(c, b - a, a) : math::madd(c - 1, b - a, b)) \
  ROW(Normalize,           Real,    math::madd(a - b, c, d)) \
  ROW(CenteredProduct,     Real,    (a - b) * c) \
  ROW(SquaredDifference,   Real,    (a - b) * (a - b)) \
  ROW(Neg,                 Any,     -a) \
  ROW(Abs,                 Any,     std::abs(a)) \
  ROW(Sign,                Any,     a > 0 ? T(1) : a < 0 ? T(-1) : T(0)) \
  ROW(Max,                 Any,     math::max(a, b)) \
  ROW(Min,                 Any,     math::min(a, b)) \
  ROW(Clamp,               Any,     math::min(math::max(a, b), c)) \
  ROW(Where,               Any,     a != 0 ? b : c) \
  ROW(Fill,                Any,     b != 0 ? c : a) \
  ROW(Eq,                  Any,     a == b ? T(1) : T(0)) \
  ROW(Ne,                  Any,     a != b ? T(1) : T(0)) \
  ROW(Lt,                  Any,     a < b ? T(1) : T(0)) \
  ROW(Le,                  Any,     a <= b ? T(1) : T(0)) \
  ROW(Gt,                  Any,     a > b ? T(1) : T(0)) \
  ROW(Ge,                  Any,     a >= b ? T(1) : T(0)) \
  ROW(Same,                Any,     (a == b) | ((a != a) & (b != b)) ? T(1) : T(0)) \
  ROW(And,                 Any,     (a != 0) & (b != 0) ? T(1) : T(0)) \
  ROW(Or,                  Any,     (a != 0) | (b != 0) ? T(1) : T(0)) \
  ROW(Xor,                 Any,     (a != 0) != (b != 0) ? T(1) : T(0)) \
  ROW(Not,                 Any,     a == 0 ? T(1) : T(0)) \
  ROW(BitAnd,              Integer, a & b) \
  ROW(BitOr,               Integer, a | b) \
  ROW(BitXor,              Integer, a ^ b) \
  ROW(BitNot,              Integer, ~a) \
  ROW(Floor,               Real,    std::floor(a)) \
  ROW(Ceil,                Real,    std::ceil(a)) \
  ROW(Round,               Real,    std::nearbyint(a)) \
  ROW(Trunc,               Real,    std::trunc(a)) \
  ROW(Reciprocal,          Real,    1 / a) \
  ROW(Sqrt,                Real,    std::sqrt(a)) \
  ROW(Rsqrt,               Real,    1 / std::sqrt(a)) \
  ROW(InverseSquare,       Real,    1 / (a * a)) \
  ROW(Cube,                Any,     a * a * a) \
  ROW(TanhBackward,        Real,    a * math::madd(-b, b, T(1))) \
  ROW(SigmoidBackward,     Real,    a * (1 - b) * b) \
  ROW(Relu,                Any,     a < 0 ? T(0) : a) \
  ROW(Threshold,           Any,     a <= b ? c : a) \
  ROW(ThresholdBackward,   Any,     b <= c ? T(0) : a) \
  ROW(HardtanhBackward,    Real,    (b <= c) | (b >= d) ? T(0) : a) \
  ROW(LeakyRelu,           Real,    a > 0 ? a : a * b) \
  ROW(LeakyReluBackward,   Real,    b > 0 ? a : a * c) \
  ROW(Hardshrink,          Real,    std::abs(a) <= b ? T(0) : a) \
  ROW(Softshrink,          Real,    a > b ? a - b : a < -b ? a + b : a * 0) \
  ROW(ShrinkBackward,      Real,    std::abs(b) <= c ? T(0) : a) \
  ROW(Hardsigmoid,         Real,    math::min(math::max(a + 3, T(0)), T(6)) / 6) \
  ROW(HardsigmoidBackward, Real,    (b > -3) & (b < 3) ? a * T(1.0 / 6) : T(0)) \
  ROW(Hardswish,           Real,    a * math::min(math::max(a + 3, T(0)), T(6)) / 6) \
  ROW(HardswishBackward,   Real,    b <= -3 ? T(0) : b < 3 ? a * (b / 3 + T(0.5)) : a) \
  ROW(Exp,                 Real,    math::exp(a)) \
  ROW(Expm1,               Real,    math::expm1(a)) \
  ROW(Log,                 Real,    math::log(a)) \
  ROW(Log1p,               Real,    math::log1p(a)) \
  ROW(Sin,                 Real,    math::sin(a)) \
  ROW(Cos,                 Real,    math::cos(a)) \
  ROW(Erf,                 Real,    math::erf(a)) \
  ROW(Tanh,                Real,    math::tanh(a)) \
  ROW(Sigmoid,             Real,    math::sigmoid(a)) \
  ROW(Silu,                Real,    a * math::sigmoid(a)) \
  ROW(SiluBackward,        Real,    a * math::sigmoid(b) * (1 + b * (1 - math::sigmoid(b)))) \
  ROW(Elu,                 Real,    a < 0 ? math::expm1(a * d) * (b * c) : a * c) \
  ROW(Softplus,            Real,    a * b > c ? a : math::softplus(a * b) / b) \
  ROW(SoftplusBackward,    Real,    b * c > d ? a : a * math::sigmoid(b * c)) \
  ROW(Mish,                Real,    a * math::mish_gate(a)) \
  ROW(MishBackward,        Real,    a * (math::mish_gate(b) + b * math::mish_gate_slope(b))) \
  ROW(LogSigmoidBackward,  Real,    a * math::sigmoid(-b)) \
  ROW(Logit,               Real,    math::log(a / (1 - a))) \
  ROW(Xlogy,               Real,    (a == 0) & (b == b) ? T(0) : a * math::log(b)) \
  ROW(Gelu,                Real,    a * math::normal_cdf(a)) \
  ROW(GeluBackward,        Real,    a * (math::normal_cdf(b) + b * math::normal_pdf(b))) \
  ROW(GeluTanh,            Real,    a * math::tanh_cdf(a)) \
  ROW(GeluTanhBackward,    Real,    a * (math::tanh_cdf(b) + b * math::tanh_pdf(b))) \
  ROW(LogSoftmaxBackward,  Real,    a - math::exp_term(b) * c)
// clang-format on

#define SINGA_ALL_FORMULAS(ROW) SINGA_FORMULAS(ROW) SINGA_RARE_FORMULAS(ROW)

namespace singa {

enum class Formula : uint8_t {
#define SINGA_NAME(name, domain, formula) name,
  SINGA_ALL_FORMULAS(SINGA_NAME)
#undef SINGA_NAME
};

constexpr const char* formula_name(Formula formula) {
#define SINGA_NAME(name, domain, text) #name,
  constexpr const char* kNames[] = {SINGA_ALL_FORMULAS(SINGA_NAME)};
#undef SINGA_NAME
  return kNames[static_cast<int>(formula)];
}

// From here on a formula evaluates a series, and costs several times what the earlier ones do.
constexpr Formula kFirstCostlyFormula = Formula::Exp;
constexpr Formula kFirstRareFormula = Formula::Pow;

constexpr int kMaxArguments = 4;

}  // namespace singa
