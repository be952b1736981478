// A product of a few rows as dot products with the columns of B, each of which streams through once.
#pragma once

#include "cpu/kernels/matmul/gemm.h"
#include "cpu/kernels/reduction/reduce_run.h"

namespace singa::cpu::SINGA_ISA {

// Columns that share each load of A, and hide the latency.
template <class T>
constexpr int kDotColumns = std::min(4, kWidthOf<T>);
// This much of the depth is summed in T, and those sums in double.
constexpr int64_t kDotPiece = 4096;
// How far ahead of its use B is fetched.
constexpr int64_t kDotBytesAhead = 4096;

// R rows of C by kDotColumns. A row's bits do not depend on R.
template <class T, int R>
class Dots {
 public:
  SINGA_INLINE Dots(const MatrixProductOf<T>& product, int64_t item, int64_t row)
      : p_(product), item_(item), row_(row), a_(p_.a.data + item * p_.a.batch_stride + row * p_.a.row_stride) {}

  // weights(j) gives column j's vector at this depth.
  template <class Weights>
  SINGA_INLINE void add(int64_t k, LanesOf<T> lanes, const Weights& weights) {
    Vector<T> across[R];
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) across[r] = lanes.load(a_ + r * p_.a.row_stride + k);
#pragma GCC unroll 4
    for (int j = 0; j < kDotColumns<T>; ++j) {
      const Vector<T> weight = weights(j);
#pragma GCC unroll 4
      for (int r = 0; r < R; ++r) sums_[r][j] = madd(across[r], weight, sums_[r][j]);
    }
  }

  SINGA_INLINE void end_piece() {
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) {
      const Vector<T> dots = sum_each<T>(sums_[r]);
#pragma GCC unroll 4
      for (int j = 0; j < kDotColumns<T>; ++j) {
        totals_[r][j] += dots[j];
        sums_[r][j] = Vector<T>{};
      }
    }
  }

  SINGA_INLINE void store(int64_t first) const {
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) {
      T* const c = p_.c + item_ * p_.c_batch_stride + (row_ + r) * p_.c_row_stride + first;
#pragma GCC unroll 4
      for (int j = 0; j < kDotColumns<T>; ++j) {
        if (first + j < p_.columns)
          c[j] = static_cast<T>(totals_[r][j]) + (p_.shared_bias ? p_.shared_bias[first + j] : 0);
      }
    }
  }

 private:
  const MatrixProductOf<T>& p_;
  const int64_t item_, row_;
  const T* const a_;
  Vector<T> sums_[R][kDotColumns<T>] = {};
  double totals_[R][kDotColumns<T>] = {};
};

// Calls body<R>(first row) for blocks that make up the rows.
template <class Body>
SINGA_INLINE void for_dot_rows(int64_t rows, const Body& body) {
  constexpr int kMost = kRegisters / 8;
  int64_t row = 0;
  for (; row + kMost <= rows; row += kMost) body.template operator()<kMost>(row);
  for (; row < rows; ++row) body.template operator()<1>(row);
}

}  // namespace singa::cpu::SINGA_ISA
