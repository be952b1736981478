// The rows of the elementwise table that take several formulas. Each gets the terms that its row lists.
#pragma once

#include <numbers>

#include "aten/native.h"

namespace singa::aten::compositions {

using F = Formula;

struct Arguments {
  Term operator[](size_t i) const { return *terms[i].term; }

  const Call& call;
  c10::ArrayRef<Factor> terms;
  ScalarType dtype;
};

inline Term is_nan(Term x) { return apply(F::Ne, x, x); }

inline Term identity(const Arguments& x) { return x[0]; }
inline Term isposinf(const Arguments& x) { return apply(F::Eq, x[0], INFINITY); }
inline Term isneginf(const Arguments& x) { return apply(F::Eq, x[0], -INFINITY); }
inline Term frac(const Arguments& x) { return x[0] - apply(F::Trunc, x[0]); }
inline Term fmax(const Arguments& x) {
  return apply(F::Where, is_nan(x[0]), x[1], apply(F::Where, apply(F::Gt, x[1], x[0]), x[1], x[0]));
}
inline Term fmin(const Arguments& x) {
  return apply(F::Where, is_nan(x[0]), x[1], apply(F::Where, apply(F::Lt, x[1], x[0]), x[1], x[0]));
}
inline Term heaviside(const Arguments& x) {
  return apply(F::Where, apply(F::Eq, x[0], 0), x[1], apply(F::Gt, x[0], 0));
}

inline Term signbit(const Arguments& x) {
  return apply(F::Lt, c10::isFloatingType(x.dtype) ? x[0].expression->apply(F::CopySign, {1, x[0]}) : x[0], 0);
}

inline Term angle(const Arguments& x) {
  return apply(F::Where, is_nan(x[0]), x[0], apply(F::Lt, x[0], 0) * std::numbers::pi);
}

inline Term sinc(const Arguments& x) {
  const Term turned = x[0] * std::numbers::pi;
  return apply(F::Where, x[0], apply(F::Sin, turned) / turned, 1);
}

inline Term logaddexp2(const Arguments& x) {
  const Term most = apply(F::Max, x[0], x[1]);
  const Term gap = apply(F::Where, apply(F::Eq, x[0], x[1]), 0, apply(F::Min, x[0], x[1]) - most);
  return apply(F::AddScaled, most, apply(F::Log1p, apply(F::Exp2, gap)), std::numbers::log2e);
}

inline Term xlog1py(const Arguments& x) {
  return apply(F::Where, apply(F::Or, x[0], is_nan(x[1])), x[0] * apply(F::Log1p, x[1]), 0);
}

inline Term entr(const Arguments& x) {
  return apply(F::Where, apply(F::Lt, x[0], 0), -INFINITY, 0 - apply(F::Xlogy, x[0], x[0]));
}

inline Term nan_to_num(const Arguments& x) {
  const double largest = x.dtype == at::kDouble  ? std::numeric_limits<double>::max()
                         : x.dtype == at::kFloat ? std::numeric_limits<float>::max()
                         : x.dtype == at::kHalf  ? double{std::numeric_limits<at::Half>::max()}
                                                 : double{std::numeric_limits<at::BFloat16>::max()};
  const double nan = x.call[1].toOptional<double>().value_or(0);
  const double posinf = x.call[2].toOptional<double>().value_or(largest);
  const double neginf = x.call[3].toOptional<double>().value_or(-largest);
  const Term finite = apply(F::Where, isposinf(x), posinf, apply(F::Where, isneginf(x), neginf, x[0]));
  return apply(F::Where, is_nan(x[0]), nan, finite);
}

inline Term round_to_decimals(const Arguments& x) {
  const int64_t decimals = x.call.integer(1);
  const double scale = std::pow(10., std::abs(static_cast<double>(decimals)));
  return decimals < 0 ? apply(F::Round, x[0] / scale) * scale : apply(F::Round, x[0] * scale) / scale;
}

// A negative eps, like None, means that the input is not clamped.
inline Term logit(const Arguments& x) {
  const double eps = x.call[1].toOptional<double>().value_or(-1);
  if (eps < 0) return apply(F::Logit, x[0]);
  const Term low = x[0].expression->constant(eps);
  return apply(F::Logit, apply(F::Where, apply(F::Lt, x[0], low), low, apply(F::Min, x[0], 1 - low)));
}

inline Term logit_backward(const Arguments& x) {
  const double eps = x.call[2].toOptional<double>().value_or(-1);
  const Term low = x[0].expression->constant(std::max(eps, 0.));
  const Term is_inside = apply(F::And, apply(F::Ge, x[1], low), apply(F::Le, x[1], 1 - low));
  return apply(F::Where, is_inside, x[0] / (x[1] * (1 - x[1])), eps < 0 ? NAN : 0);
}

}  // namespace singa::aten::compositions
