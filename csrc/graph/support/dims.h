#pragma once

#include <utility>
#include <vector>

#include "graph/support/small_vector.h"

namespace singa {

// Sizes or strides, inline up to a batch of volumes.
template <class Int>
using BasicDims = SmallVector<Int, 5>;
using Dims = BasicDims<int64_t>;

template <class Int = int64_t>
Int product(const BasicDims<Int>& sizes) {
  Int total = 1;
  for (Int size : sizes) total *= size;
  return total;
}

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace singa
