// The formulas that few programs use, in the form of formulas.h. They have loops on the CPU and a case in the GPU's
// precompiled kernel, and are never translated to Triton. Their functions are in rare_math.h.
#pragma once

// clang-format off
#define SINGA_RARE_FORMULAS(ROW) \
  ROW(Pow,         Any,     math::pow(a, b)) \
  ROW(Fmod,        Any,     math::fmod(a, b)) \
  ROW(Remainder,   Any,     math::remainder(b, math::fmod(a, b))) \
  ROW(FloorDivide, Any,     math::floor_divide<false>(a, b, math::fmod(a, b))) \
  ROW(TruncDivide, Any,     math::trunc_divide(a, b)) \
  ROW(ShiftLeft,   Integer, math::shift_left(a, b)) \
  ROW(ShiftRight,  Integer, math::shift_right(a, b)) \
  ROW(CopySign,    Real,    std::copysign(a, b)) \
  ROW(Hypot,       Real,    math::hypot(a, b)) \
  ROW(Exp2,        Real,    math::exp2(a)) \
  ROW(Log2,        Real,    math::log2(a)) \
  ROW(Log10,       Real,    math::log10(a)) \
  ROW(LogAddExp,   Real,    math::log_add_exp(a, b)) \
  ROW(Tan,         Real,    math::sin(a) / math::cos(a)) \
  ROW(Asin,        Real,    math::atan2(a, math::other_leg(a))) \
  ROW(Acos,        Real,    math::atan2(math::other_leg(a), a)) \
  ROW(Atan,        Real,    math::atan2(a, T(1))) \
  ROW(Atan2,       Real,    math::atan2(a, b)) \
  ROW(Sinh,        Real,    math::sinh(a)) \
  ROW(Cosh,        Real,    math::cosh(a)) \
  ROW(Asinh,       Real,    math::asinh(a)) \
  ROW(Acosh,       Real,    math::acosh(a)) \
  ROW(Atanh,       Real,    math::atanh(a))
// clang-format on
