// Products with so few rows that packing B would cost more than the arithmetic. B streams through once.
#include "cpu/kernels/matmul/dots.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Each element of C as a dot product.
template <class E, class T = typename E::Computed>
void by_dots(const MatrixProductOf<T>& p, const typename E::Stored* matrix, int threads) {
  constexpr int kTogether = kDotColumns<T>;
  constexpr int64_t kItem = sizeof(typename E::Stored);
  const int64_t groups = ceil_div(p.columns, kTogether);
  const int64_t ahead = kTogether * ceil_div(kDotBytesAhead, kTogether * p.depth * kItem) * p.b.column_stride;
  parallel(p.batch * groups, threads_for(p.batch * p.columns * p.depth, threads), [&](int64_t begin, int64_t end, int) {
    int64_t item = begin / groups, first = begin % groups * kTogether;
    for (int64_t job = begin; job < end; ++job, first += kTogether) {
      if (first >= p.columns) {
        ++item;
        first = 0;
      }
      const typename E::Stored* b[kTogether];
      for (int j = 0; j < kTogether; ++j)
        b[j] = matrix + item * p.b.batch_stride + std::min(first + j, p.columns - 1) * p.b.column_stride;
      for_dot_rows(p.rows, [&]<int R>(int64_t row) __attribute__((always_inline)) {
        Dots<T, R> dots(p, item, row);
        for (int64_t start = 0; start < p.depth; start += kDotPiece) {
          const auto add = [&](int64_t i, LanesOf<T> lanes) __attribute__((always_inline)) {
            dots.add(start + i, lanes, [&](int j) __attribute__((always_inline)) {
              if (i * kItem % kLineBytes == 0) prefetch_far(b[j] + start + i + ahead);
              return load_widened<E>(b[j] + start + i, lanes);
            });
          };
          for_vectors<T>(std::min(p.depth - start, kDotPiece), add);
          dots.end_piece();
        }
        dots.store(first);
      });
    }
  });
}

// C as sums of the rows of B.
template <class E, class T = typename E::Computed>
void by_rows(const MatrixProductOf<T>& p, const typename E::Stored* matrix, int threads) {
  constexpr int kTogether = 8;                        // rows of B for each pass over C
  constexpr int64_t kMostColumns = 8192 / sizeof(T);  // C stays in the first-level cache
  threads = threads_for(p.batch * p.columns * p.depth, threads);
  const int64_t width = std::min(kMostColumns, round_up(ceil_div(p.columns, ceil_div(threads, p.batch)), kPanelOf<T>));
  const int64_t pieces = ceil_div(p.columns, width);
  parallel(p.batch * pieces, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t item = job / pieces;
      const int64_t first = job % pieces * width;
      const int64_t count = std::min(width, p.columns - first);
      const auto add = [&]<int N>(int64_t k) {
        const int64_t stride = p.b.row_stride;
        const typename E::Stored* b = matrix + item * p.b.batch_stride + k * stride + first;
        for (int64_t row = 0; row < p.rows; ++row) {
          T* c = p.c + item * p.c_batch_stride + row * p.c_row_stride + first;
          const T* start = k > 0 ? c : p.shared_bias ? p.shared_bias + first : nullptr;
          Vector<T> a[N];
          for (int i = 0; i < N; ++i)
            a[i] = broadcast(p.a.data[item * p.a.batch_stride + row * p.a.row_stride + (k + i) * p.a.column_stride]);
          for_vectors<T>(count, [&](int64_t n, LanesOf<T> lanes) __attribute__((always_inline)) {
            Vector<T> sum{};
#pragma GCC unroll 8
            for (int i = 0; i < N; ++i) {
              prefetch_far(b + (i + N) * stride + n);
              sum = madd(a[i], load_widened<E>(b + i * stride + n, lanes), sum);
            }
            lanes.store(c + n, start ? sum + lanes.load(start + n) : sum);
          });
        }
      };
      int64_t k = 0;
      for (; k + kTogether <= p.depth; k += kTogether) add.template operator()<kTogether>(k);
      for (; k < p.depth; ++k) add.template operator()<1>(k);
    }
  });
}

template <class T>
bool suits_dots(const MatrixProductOf<T>& p) {
  return p.a.column_stride == 1 && p.b.row_stride == 1;
}

}  // namespace

template <class T>
bool has_few_rows(const MatrixProductOf<T>& p, DType b_dtype) {
  if (p.accumulates) return false;
  constexpr int64_t kMostDepthByRows = 16384;  // of one running fp32 sum
  const bool suits_rows =
      p.b.column_stride == 1 && p.columns >= kPanelOf<T> && (p.depth <= kMostDepthByRows || std::is_same_v<T, double>);
  constexpr int64_t kLeastDepthOfMany = 16 * kWidth;  // each dot product ends with a sum across the lanes
  if (item_size(b_dtype) < int64_t{sizeof(float)} && suits_dots(p) && p.depth >= kLeastDepthOfMany)
    return p.rows <= kFewRowsOfNarrow;
  return p.rows <= kFewRows && (suits_dots(p) || suits_rows);
}

template <class T>
void multiply_few_rows(const MatrixProductOf<T>& p, const void* b, DType dtype, int threads) {
  const auto run = [&]<class E>(E) {
    (suits_dots(p) ? by_dots<E> : by_rows<E>)(p, static_cast<const typename E::Stored*>(b), threads);
  };
  if constexpr (std::is_same_v<T, double>) {
    run(elements::Double{});
  } else {
    elements::with_widened(dtype, run);
  }
}

template bool has_few_rows(const MatrixProductOf<float>&, DType);
template bool has_few_rows(const MatrixProductOf<double>&, DType);
template void multiply_few_rows(const MatrixProductOf<float>&, const void*, DType, int);
template void multiply_few_rows(const MatrixProductOf<double>&, const void*, DType, int);

}  // namespace singa::cpu::SINGA_ISA
