#pragma once

#include "aten/expression.h"

namespace singa::aten {

struct Moments {
  Tensor mean;
  Tensor squares;  // the sum of squared differences from the mean
};

// Over the dimensions where `kept` is one. Two passes, so a mean far from zero costs no accuracy.
inline Moments record_moments(const char* name, const Tensor& x, IntArrayRef kept, ScalarType dtype) {
  const Moments moments{empty(kept, dtype), empty(kept, dtype)};
  const Tensor total = empty(kept, dtype);
  Expression sum(name, x.sizes(), dtype);
  sum.fold(total, Fold::Sum, sum.load(x));
  sum.record();
  Expression mean(name, kept, dtype);
  mean.store(moments.mean, mean.load(total) / (x.numel() / total.numel()));
  mean.record();
  Expression squares(name, x.sizes(), dtype);
  squares.fold(moments.squares, Fold::Sum,
               apply(Formula::SquaredDifference, squares.load(x), squares.load(moments.mean)));
  squares.record();
  return moments;
}

}  // namespace singa::aten
