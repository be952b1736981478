// A^T B for two tall matrices, as in the weight's gradient of a narrow layer. The result stays in cache, so packing
// would be most of the work. Threads share the depth, and read a band of both factors where it lies.
#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int kRows = kRegisters / 4, kVectors = 3;
constexpr int64_t kMostNarrow = 128, kMostResult = 64 << 10, kLeastDepth = 1024;
// A band is this deep or more, and otherwise has this many floats.
constexpr int64_t kLeastBand = 64, kBandFloats = 16 << 10;

// One factor gives the vectors, and the elements of the other are broadcast.
struct Factor {
  const float* data;
  int64_t width, pitch, result_stride;
};

// The next band, which is asked for evenly while this one is multiplied.
struct Ahead {
  const char *narrow, *wide;
  int64_t narrow_pace, wide_pace;  // in bytes, at each step
};

template <int V>
void add_tile(const float* a, int64_t a_pitch, const float* b, int64_t b_pitch, int64_t depth, Lanes last, float* c,
              int64_t c_pitch, int first_row, Ahead& ahead) {
  Vec sums[kRows][V] = {};
  auto [narrow, wide, narrow_pace, wide_pace] = ahead;
  for (int64_t k = 0; k < depth; ++k, a += a_pitch, b += b_pitch, narrow += narrow_pace, wide += wide_pace) {
    prefetch_far(narrow);
    prefetch_far(wide);
    prefetch_far(wide + kLineBytes);
    Vec across[V];
#pragma GCC unroll 3
    for (int v = 0; v < V; ++v) across[v] = v < V - 1 ? load(b + v * kWidth) : last.load(b + v * kWidth);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 3
      for (int v = 0; v < V; ++v) sums[r][v] = madd(broadcast(a[r]), across[v], sums[r][v]);
    }
  }
  ahead.narrow = narrow;
  ahead.wide = wide;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 3
    for (int v = 0; v < V; ++v) {
      float* const to = c + r * c_pitch + v * kWidth;
      if (r >= first_row) store(to, load(to) + sums[r][v]);
    }
  }
}

void add_band(const Factor& narrow, const Factor& wide, Range band, float* sums, int64_t pitch) {
  const int64_t tiles = ceil_div(narrow.width, kRows) * ceil_div(wide.width, kVectors * kWidth);
  const auto pace = [&](const Factor& factor) { return ceil_div(factor.pitch * sizeof(float), tiles); };
  const auto next = [&](const Factor& factor) {
    return reinterpret_cast<const char*>(factor.data + band.end * factor.pitch);
  };
  Ahead ahead{next(narrow), next(wide), pace(narrow), pace(wide)};
  for (int64_t column = 0; column < wide.width; column += kVectors * kWidth) {
    const int64_t vectors = std::min<int64_t>(kVectors, ceil_div(wide.width - column, kWidth));
    const auto add = vectors == 3 ? add_tile<3> : vectors == 2 ? add_tile<2> : add_tile<1>;
    for (int64_t row = 0; row < narrow.width; row += kRows) {
      // The last tile ends where the rows do, and leaves out those that have been done.
      const int64_t start = std::min(row, narrow.width - kRows);
      add(narrow.data + band.begin * narrow.pitch + start, narrow.pitch, wide.data + band.begin * wide.pitch + column,
          wide.pitch, band.size(), Lanes(wide.width - column - (vectors - 1) * kWidth), sums + start * pitch + column,
          pitch, row - start, ahead);
    }
  }
}

}  // namespace

bool is_tall(const MatrixProduct& p, int threads) {
  const int64_t narrow = std::min(p.rows, p.columns);
  return p.batch == 1 && !p.accumulates && !p.shared_bias && p.a.row_stride == 1 && p.b.column_stride == 1 &&
         narrow >= kRows && narrow <= kMostNarrow && p.rows * p.columns <= kMostResult &&
         p.depth >= std::max(kLeastDepth, 4 * kLeastBand * threads);
}

void multiply_tall(const MatrixProduct& p, int threads) {
  Factor narrow{p.a.data, p.rows, p.a.column_stride, p.c_row_stride}, wide{p.b.data, p.columns, p.b.row_stride, 1};
  if (narrow.width > wide.width) std::swap(narrow, wide);
  const int64_t pitch = round_up(wide.width, kWidth), size = narrow.width * pitch;
  const int64_t band = std::max(kLeastBand, kBandFloats / (narrow.width + wide.width));
  // The sums of this many bands are added up apart, which keeps each running sum short.
  constexpr int64_t kBandsTogether = 16;
  threads = threads_for(p.depth * size / kWidth, threads);
  const Workspace workspace(2 * size * sizeof(float), threads);
  parallel(p.depth, threads, [&](int64_t begin, int64_t end, int part) {
    float *const totals = floats(workspace[part]), *const sums = totals + size;
    std::fill_n(totals, 2 * size, 0.f);
    for (int64_t k = begin, count = 1; k < end; k += band, ++count) {
      add_band(narrow, wide, {k, std::min(end, k + band)}, sums, pitch);
      if (count % kBandsTogether != 0 && k + band < end) continue;
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) totals[i] += std::exchange(sums[i], 0.f);
    }
  });
  parallel(narrow.width, threads_for(threads * size, threads), [&](int64_t begin, int64_t end, int) {
    float* const totals = floats(workspace[0]);
    for (int part = 1; part < threads; ++part) {
      const float* const more = floats(workspace[part]);
#pragma omp simd
      for (int64_t i = begin * pitch; i < end * pitch; ++i) totals[i] += more[i];
    }
    float* const to = p.c + begin * narrow.result_stride;
    if (wide.result_stride != 1)
      return transpose(to, wide.result_stride, totals + begin * pitch, pitch, wide.width, end - begin);
    for (int64_t r = begin; r < end; ++r) copy_floats(p.c + r * narrow.result_stride, totals + r * pitch, wide.width);
  });
}

}  // namespace singa::cpu::SINGA_ISA
