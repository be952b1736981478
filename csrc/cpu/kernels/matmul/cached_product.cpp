// Products of blocks that are in cache already. Nothing is packed or prefetched, so a shallow one loses little.
#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {
namespace {

struct CachedStrip {
  const float* a;
  int64_t a_row, a_step;
  const float* b;
  int64_t b_stride, depth, width;
  float* c;
  int64_t c_stride;
  bool accumulate;
};

template <int R, int V>
void multiply_strip(const CachedStrip& s) {
  Vec sums[R][V];
  const float* a[R];
#pragma GCC unroll 6
  for (int r = 0; r < R; ++r) {
    a[r] = s.a + r * s.a_row;
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) sums[r][v] = Vec{};
  }
  const int64_t step = s.a_step, b_stride = s.b_stride;
  const float* b = s.b;
#pragma GCC unroll 2
  for (int64_t k = 0, left = s.depth; left > 0; --left, k += step, b += b_stride) {
    Vec across[V];
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) across[v] = load(b + v * kWidth);
#pragma GCC unroll 6
    for (int r = 0; r < R; ++r) {
      const Vec down = broadcast(a[r][k]);
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) sums[r][v] = madd(down, across[v], sums[r][v]);
    }
  }
  const Lanes tail(s.width - (V - 1) * kWidth);
  const bool accumulate = s.accumulate;
  const int64_t c_stride = s.c_stride;
  float* c = s.c;
#pragma GCC unroll 6
  for (int r = 0; r < R; ++r, c += c_stride) {
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) {
      if (accumulate) sums[r][v] += v < V - 1 ? load(c + v * kWidth) : tail.load(c + v * kWidth);
      v < V - 1 ? store(c + v * kWidth, sums[r][v]) : tail.store(c + v * kWidth, sums[r][v]);
    }
  }
}

constexpr auto kStripKernels = []<size_t... I>(std::index_sequence<I...>) {
  return std::array{multiply_strip<I / kPanelVectors + 1, I % kPanelVectors + 1>...};
}(std::make_index_sequence<kStrip * kPanelVectors>());

}  // namespace

void multiply_cached(const Matrix& a, const float* b, int64_t b_stride, Shape3 shape, float* c, int64_t c_stride,
                     bool accumulate) {
  for (int64_t column = 0; column < shape.columns; column += kPanel) {
    CachedStrip strip{a.data,
                      a.row_stride,
                      a.column_stride,
                      b + column,
                      b_stride,
                      shape.depth,
                      std::min(kPanel, shape.columns - column),
                      c + column,
                      c_stride,
                      accumulate};
    for (int64_t left = shape.rows, height; left > 0; left -= height) {
      // The last two strips share their rows, because a short one cannot hide the latency.
      height = left <= kStrip ? left : std::min<int64_t>(kStrip, (left + 1) / 2);
      kStripKernels[(height - 1) * kPanelVectors + (strip.width - 1) / kWidth](strip);
      strip.a += height * a.row_stride;
      strip.c += height * c_stride;
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
