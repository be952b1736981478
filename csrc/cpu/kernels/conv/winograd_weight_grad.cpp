// The gradient of 3 x 3 filters by Winograd's method. Batches of patches and of the output gradient's tiles are
// transformed, and their products are summed at each point. A result that is not finite is refused, because an infinity
// would turn into NaN, and so is one with a tap that has been lost in the others' rounding. The tiles are
// small, because with large ones the corner taps round four times as much as in the direct form.
#include "cpu/kernels/conv/winograd_transforms.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// With fewer channels the transforms cost more than is saved, and with fewer pixels the result's does.
constexpr int64_t kLeastChannels = 32, kLeastPixels = 384;
// A batch stays in the last-level cache, which grows with the cores, but is deep enough to pay for a pass over the
// sums.
constexpr int64_t kBatchFloats = 768 << 10, kLeastBatchTiles = 256;
// A tap whose terms are this much smaller than another's has lost that many of its bits.
constexpr float kWeakTap = 0x1p-8f;

// A matrix for each point. Its rows are whole vectors, and the matrices do not share cache sets.
struct Points {
  Points(int64_t points, int64_t rows, int64_t columns)
      : row_stride(round_up(columns, kWidth)),
        point_stride(round_up(rows * row_stride, 1024) + 80),
        memory(points * point_stride * sizeof(float)) {}

  float* data() const { return floats(memory.data()); }

  int64_t row_stride, point_stride;
  Scratch memory;
};

template <int kIn, int kOut, Line (*step)(Line)>
void read_square(const Square<kIn>& square, int64_t channels, const Points& points, int64_t row) {
  float* const to = points.data() + row * points.row_stride;
  const int64_t stride = points.point_stride;
  for (int64_t channel = 0; channel < channels; channel += kWidth) {
    const Lanes lanes(channels - channel);
    transform<kIn, kOut, step>(
        [&](int i, int j) __attribute__((always_inline)) { return lanes.load(square.pixels[i][j] + channel); },
        [&](int i, int j, Vec v) __attribute__((always_inline)) { store(to + (kOut * i + j) * stride + channel, v); });
  }
}

// Whether one tap of a weight's gradient is far smaller than another in all filters, as where the large pixels meet
// only some of the taps. A sample of the filters shows it.
bool has_weak_tap(const Correlation& c, const float* gradient) {
  constexpr int64_t kSampledFilters = 16;
  std::array<float, 9> sizes{};
  for (int64_t f = 0; f < c.filters; f += c.filters / kSampledFilters) {
    for (int t = 0; t < 9; ++t) {
      const float* const row = gradient + (9 * f + t) * c.channels;
      float size = 0;
#pragma omp simd reduction(+ : size)
      for (int64_t channel = 0; channel < c.channels; ++channel) size += std::abs(row[channel]);
      sizes[t] += size;
    }
  }
  return std::ranges::min(sizes) < std::ranges::max(sizes) * kWeakTap;
}

}  // namespace

bool suits_winograd_weight_grad(const Correlation& c) {
  return has_winograd_form(c, kLeastChannels) && c.pixels() >= kLeastPixels;
}

bool winograd_weight_grad(const Correlation& c, const float* in, const float* out_grad, float* result, int threads) {
  using Method = SmallTiles;
  constexpr int kTile = Method::kTile, kSide = Method::kPatch, kPoints = kSide * kSide;
  const int64_t down = ceil_div(c.height, kTile), across = ceil_div(c.width, kTile), tiles = c.in.batch * down * across;
  const int64_t widest = std::max(c.channels, c.filters);
  const int64_t most = std::max(kLeastBatchTiles, kBatchFloats / kPoints / widest) * std::max(1, threads / 4);
  const int64_t batch = ceil_div(tiles, ceil_div(tiles, most));
  const Points patches(kPoints, batch, c.channels), grads(kPoints, batch, c.filters),
      sums(kPoints, c.filters, c.channels);
  const std::vector<float> zeros(widest);
  MatrixProduct product;
  product.batch = kPoints;
  product.rows = c.filters;
  product.columns = c.channels;
  product.a = {grads.data(), grads.point_stride, 1, grads.row_stride};
  product.b = {patches.data(), patches.point_stride, patches.row_stride, 1};
  product.c = sums.data();
  product.c_batch_stride = sums.point_stride;
  product.c_row_stride = sums.row_stride;
  for (int64_t first = 0; first < tiles; first += batch) {
    product.depth = std::min(batch, tiles - first);
    product.accumulates = first > 0;
    share_range(product.depth, jobs_for(product.depth * kPoints * widest, threads), threads,
                [&](int64_t begin, int64_t end, int) {
                  for (int64_t row = begin; row < end; ++row) {
                    const int64_t t = first + row, n = t / across / down, y = t / across % down * kTile,
                                  x = t % across * kTile;
                    read_square<kSide, kSide, Method::from_patch>(
                        {c.in, in, n, y + c.least_dy, x + c.least_dx, zeros.data()}, c.channels, patches, row);
                    read_square<kTile, kSide, Method::from_tile>({c.out, out_grad, n, y, x, zeros.data()}, c.filters,
                                                                 grads, row);
                  }
                });
    multiply(product, threads);
  }
  std::atomic<bool> finite = true;
  parallel(c.filters, threads, [&](int64_t begin, int64_t end, int) {
    Vec zero_times_results{};
    for (int64_t f = begin; f < end; ++f) {
      for (int64_t channel = 0; channel < c.channels; channel += kWidth) {
        const Lanes lanes(c.channels - channel);
        const float* const from = sums.data() + f * sums.row_stride + channel;
        transform<kSide, 3, Method::to_filter>(
            [&](int i, int j)
                __attribute__((always_inline)) { return lanes.load(from + (kSide * i + j) * sums.point_stride); },
            [&](int i, int j, Vec v) __attribute__((always_inline)) {
              zero_times_results += v * 0.f;
              lanes.store(result + (9 * f + 3 * i + j) * c.channels + channel, v);
            });
      }
    }
    if (!is_finite(zero_times_results)) finite = false;
  });
  return finite && !has_weak_tap(c, result);
}

}  // namespace singa::cpu::SINGA_ISA
