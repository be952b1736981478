// The parts of sparse tensors, which are dense tensors of ours.
#pragma once

#include "aten/fallback/decomposition.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {

inline bool is_coo(const Tensor& tensor) {
  return tensor.is_sparse() && tensor.is_privateuseone() && is_computable(tensor) && tensor.sparse_dim() > 0;
}

// A CSR or CSC matrix, with no batch or dense dimensions.
inline bool is_compressed(const Tensor& tensor) {
  return (tensor.layout() == at::kSparseCsr || tensor.layout() == at::kSparseCsc) && tensor.is_privateuseone() &&
         is_computable(tensor) && tensor.dim() == 2;
}

// Whether it is one of those two, and has floats stored.
inline bool has_float_entries(const Tensor& tensor) {
  return (is_coo(tensor) || is_compressed(tensor)) && tensor.is_floating_point() && tensor._nnz() > 0 &&
         tensor.numel() > 0;
}

inline Tensor stored_values(const Tensor& sparse) { return sparse.is_sparse() ? sparse._values() : sparse.values(); }

// For each sparse dimension, the index of each stored value.
inline std::vector<Tensor> coordinates_of(const char* name, const Tensor& sparse) {
  if (sparse.is_sparse()) return sparse._indices().unbind(0);
  const auto expanded = [&](const Tensor& bounds) {
    return segment_numbers(name, sliced(bounds, 0, 1, bounds.numel() - 2), sparse._nnz());
  };
  if (sparse.layout() == at::kSparseCsr) return {expanded(sparse.crow_indices()), sparse.col_indices()};
  return {sparse.row_indices(), expanded(sparse.ccol_indices())};
}

// A sparse tensor with the same entries, and other values.
inline Tensor with_values(const Tensor& sparse, const Tensor& values) {
  Tensor result = sparse.clone();
  stored_values(result).copy_(values);
  return result;
}

}  // namespace singa::aten
