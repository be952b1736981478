// What batch, layer and group norm share. Each records reductions for the statistics, a little arithmetic on those,
// and one elementwise pass over the input.
#pragma once

#include "aten/native.h"

namespace singa::aten {

// The dtype of the saved statistics: the parameters', which may be float beside a 16-bit input.
// Empty unless every defined parameter has that dtype and these sizes.
inline std::optional<ScalarType> parameter_dtype(const Tensor& input, const TensorRefs& parameters, IntArrayRef sizes) {
  std::optional<ScalarType> dtype;
  for (const Tensor& parameter : parameters) {
    if (!parameter.defined()) continue;
    if (parameter.sizes() != sizes || parameter.scalar_type() != dtype.value_or(parameter.scalar_type())) return {};
    dtype = parameter.scalar_type();
  }
  const ScalarType own = input.scalar_type();
  if (!input.is_floating_point() || input.numel() == 0 || (dtype && dtype != own && dtype != computed_as(own)))
    return {};
  return dtype.value_or(own);
}

inline Tensor empty_if(bool wanted, IntArrayRef sizes, ScalarType dtype,
                       at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return wanted ? empty(sizes, dtype, format) : Tensor();
}

// 1 / sqrt(variance + eps), or zero where that would divide by zero, as in PyTorch's batch norm.
inline Term inverse_deviation(Term variance, double eps) {
  const Term invstd = apply(Formula::Rsqrt, variance + eps);
  return eps == 0 ? apply(Formula::Where, variance, invstd, 0) : invstd;
}

// Views of per-channel vectors that broadcast against the input.
struct Channels {
  explicit Channels(const Tensor& input) : sizes(input.dim(), 1), format(input.suggest_memory_format()) {
    sizes[1] = input.size(1);
    count = static_cast<double>(input.numel() / sizes[1]);
    if (input.is_contiguous()) format = at::MemoryFormat::Contiguous;
  }

  Tensor operator()(const Tensor& vector) const { return vector.defined() ? reshaped(vector, sizes) : vector; }

  at::DimVector sizes;
  at::MemoryFormat format;
  double count;  // of one channel's elements
};

}  // namespace singa::aten
