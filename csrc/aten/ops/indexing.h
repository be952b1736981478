#pragma once

#include "aten/expression.h"

namespace singa::aten {

// Records the check of an int32 or int64 index against the table's dimension, which fills in the
// rule's extent and stride. Both tensors have the same rank, of at least one, and have elements.
Lookup look_up(const char* name, const Tensor& table, int64_t dim, const Tensor& index, Indexing rule);

}  // namespace singa::aten
