#pragma once

#include "aten/expression.h"

namespace singa::aten {

// All tensors have the same rank, of at least one, and have elements. The index is int32 or int64,
// and is broadcast to `sizes`, or to those of `values`.
Tensor record_gather(const char* name, const Tensor& table, const Tensor& index, IntArrayRef sizes,
                     const Indexing& rule);
// A new contiguous tensor: `start`, broadcast to `sizes` (zeros if undefined), plus the scattered values.
Tensor record_scatter_sum(const char* name, const Tensor& start, IntArrayRef sizes, const Tensor& index,
                          const Tensor& values, const Indexing& rule);

}  // namespace singa::aten
