#pragma once

#include "aten/expression.h"
#include "aten/generator.h"

namespace singa::aten {

// Records uniform draws from [0, 1) into a new, dense tensor of floats or doubles, and returns it.
inline Tensor filled_with_draws(const char* name, Tensor draws, const std::optional<at::Generator>& generator) {
  std::vector<Scalar> scalars = reserve_uniform(generator, draws.nbytes());
  if (draws.numel() > 0) record(name, {Op::Uniform}, {}, {draws}, std::move(scalars));
  return draws;
}

}  // namespace singa::aten
