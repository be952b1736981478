#pragma once

#include "aten/expression.h"

namespace singa::aten {

// Records the check of an int32 or int64 index against the table's dimension, which fills in the
// rule's extent and stride. Both tensors have the same rank, of at least one.
Lookup look_up(const char* name, const Tensor& table, int64_t dim, const Tensor& index, Indexing rule);

// Records a check that raises the complaint, a literal, if the one boolean is true. Returns a zero
// for the op to add in, so that its result fails with the check.
Tensor zero_unless(const char* name, const Tensor& wrong, const char* complaint);

}  // namespace singa::aten
