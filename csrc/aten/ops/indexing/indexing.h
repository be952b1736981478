// Checked indices, which the indexing ops and the losses share.
#pragma once

#include "aten/native.h"

namespace singa::aten {

inline bool is_index(const Tensor& index) {
  return index.numel() > 0 && (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
}

inline at::DimVector with_size(IntArrayRef sizes, int64_t dim, int64_t size) {
  at::DimVector result(sizes);
  result[dim] = size;
  return result;
}

// The tensor's elements along `dim`, with size one in the other dimensions.
inline Tensor along(const Tensor& tensor, int64_t dim, int64_t rank) {
  return tensor.reshape(with_size(at::DimVector(rank, 1), dim, tensor.numel()));
}

// The value that a sum, a maximum or a minimum of floats starts from.
inline double initial_value(ReduceOp reduce_op) {
  return reduce_op == ReduceOp::Sum ? 0 : reduce_op == ReduceOp::Max ? -INFINITY : INFINITY;
}

// Records the bounds check of an index, and returns its product with the rule's stride.
Tensor offsets_of(const char* name, const Tensor& index, const Indexing& rule);

// Records the check of an int32 or int64 index against the table's dimension, which fills in the
// rule's extent and stride. Both tensors have the same rank, of at least one.
Lookup look_up(const char* name, const Tensor& table, int64_t dim, const Tensor& index, Indexing rule);

// Records a check that raises the message, which must be a literal, if the one boolean in `wrong` is true. Returns a
// zero for the op to add to its result, which then depends on the check and fails with it.
Tensor zero_unless(const char* name, const Tensor& wrong, const char* message);

// For each of `count` positions, how many of the starts are at or before it. A start may be `count` itself.
Tensor segment_numbers(const char* name, const Tensor& starts, int64_t count);

// The value of a new int64 tensor of one element. If it is cheap, only the work that it depends on is run.
int64_t read_count(const Tensor& count);

// A mask without the last dimensions along which it is broadcast, and how many elements each of its own stands for.
std::pair<Tensor, int64_t> mask_of_rows(const Tensor& mask);

// The positions of the true elements in a contiguous copy of the mask. Their number is read.
Tensor true_positions(const char* name, const Tensor& mask);

// The runs of equal neighbours in a vector that has elements. Their number is read.
struct Runs {
  Tensor starts;
  Tensor numbers;  // of each element's run
};
Runs find_runs(const char* name, const Tensor& values);

// A binary search in each row of `sorted` for each value in the same row of `values`; a vector serves all rows. The
// result is the first position whose element `stops`, which is Gt or Ge, the value.
Tensor search_rows(const char* name, const Tensor& sorted, const Tensor& values, Formula stops);

// The items of a subscript, each a tensor or None.
using Indices = c10::ArrayRef<c10::IValue>;

// These record index and _index_put_impl_ for a subscript with several tensors, and return as a recorder does.
bool index_several(Call& call, const Tensor& self, Indices indices);
bool put_several(Call& call, const Tensor& self, Indices indices, const Tensor& values, bool accumulate, bool unsafe);

}  // namespace singa::aten
