// The parameters of offsets.cu.
#pragma once

#include "cuda/kernels/check.h"
#include "graph/ir/attributes.h"
#include "graph/math/scalar_math.h"

namespace singa::cuda::offsets {

struct Parameters {
  SINGA_INLINE bool is_ignored(int64_t index) const { return rule.has_ignored && index == rule.ignored; }
  SINGA_INLINE bool is_wrong(int64_t index) const {
    return (index < (rule.wrap_negative ? -rule.extent : 0) || index >= rule.extent) && !is_ignored(index);
  }

  Indexing rule;
  int64_t count;
  const int64_t* indices;
  int64_t* offsets;
  Check check;
};

}  // namespace singa::cuda::offsets
