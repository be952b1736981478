// 3 x 3 convolutions of stride one by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray, 2016): 16 products
// for each 2 x 2 tile of the output, where the direct form takes 36. Its coefficients are 1 and 1/2,
// so it rounds no worse; the larger tiles do, and are not used.
//
// A batch of tiles is transformed into 16 matrices, multiplied, and transformed back. An infinity
// would turn into NaN and spread over its tile, so a result that is not finite is refused.
//
// A tap's term is a difference of sums that hold the other taps' terms, which cancel only to within their rounding. So
// a pixel under a tap of zero would leak into the result, and filters with such taps are refused too.
#include "cpu/kernels/conv/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int kPoints = 16;
// With fewer channels the transforms cost more than is saved, and with fewer tiles the weights' does.
constexpr int64_t kLeastChannels = 32, kLeastTiles = 96;
// A batch stays in the last-level cache, but has enough tiles to pay for packing the weights again.
constexpr int64_t kBatchFloats = 48 << 10, kLeastBatchTiles = 256;

// A tap this much smaller than its filter's largest is lost in that one's rounding.
constexpr float kNegligibleTap = 0x1p-22f;
// By chance, about one trained or random weight in a million is that small. A mask makes far more of them so.
constexpr int64_t kWeightsPerChanceZero = 1 << 15;
// In a weight's gradient, a tap whose terms are this much smaller than another's has lost that many of its bits.
constexpr float kWeakTap = 0x1p-8f;

// One dimension of each transform. A patch has four pixels, a tile two, and a filter three taps.
using Four = std::array<Vec, 4>;
SINGA_INLINE Four from_patch(Four d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
SINGA_INLINE Four from_filter(Four g) { return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]}; }
SINGA_INLINE Four to_tile(Four m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
// The transposes of the last two.
SINGA_INLINE Four to_filter(Four m) {
  return {m[0] + (m[1] + m[2]) * 0.5f, (m[1] - m[2]) * 0.5f, m[3] + (m[1] + m[2]) * 0.5f};
}
SINGA_INLINE Four from_tile(Four y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }

// Applies `step` along both dimensions of a square of side `kIn`, and gives one of side `kOut`.
template <int kIn, int kOut, Four (*step)(Four), class Get, class Put>
SINGA_INLINE void transform(const Get& get, const Put& put) {
  Four columns[4] = {};
#pragma GCC unroll 4
  for (int j = 0; j < kIn; ++j) {
#pragma GCC unroll 4
    for (int i = 0; i < kIn; ++i) columns[j][i] = get(i, j);
    columns[j] = step(columns[j]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kOut; ++i) {
    const Four row = step({columns[0][i], columns[1][i], columns[2][i], columns[3][i]});
#pragma GCC unroll 4
    for (int j = 0; j < kOut; ++j) put(i, j, row[j]);
  }
}

// A matrix for each point. Its rows are whole vectors, and the matrices do not share cache sets.
struct Points {
  Points(int64_t rows, int64_t columns)
      : row_stride(round_up(columns, kWidth)),
        point_stride(round_up(rows * row_stride, 1024) + 80),
        memory(kPoints * point_stride * sizeof(float)) {}

  float* at(int i, int j, int64_t row, int64_t column) const {
    return data() + (4 * i + j) * point_stride + row * row_stride + column;
  }
  float* data() const { return floats(memory.data()); }
  Matrix matrix() const { return {data(), point_stride, row_stride, 1}; }
  Matrix transposed() const { return {data(), point_stride, 1, row_stride}; }

  int64_t row_stride, point_stride;
  Scratch memory;
};

void multiply_points(Matrix a, Matrix b, const Points& c, Shape3 shape, bool accumulates, int threads,
                     bool is_b_packed = false) {
  MatrixProduct product;
  product.packed_b = is_b_packed ? b.data : nullptr;
  product.packed_batch_stride = b.batch_stride;
  product.batch = kPoints;
  product.rows = shape.rows;
  product.depth = shape.depth;
  product.columns = shape.columns;
  product.a = a;
  product.b = b;
  product.accumulates = accumulates;
  product.c = c.data();
  product.c_batch_stride = c.point_stride;
  product.c_row_stride = c.row_stride;
  multiply(product, threads);
}

// Notes whether any value is infinite or NaN.
class FiniteCheck {
 public:
  explicit FiniteCheck(std::atomic<bool>& finite) : finite_(finite) {}
  ~FiniteCheck() {
    for (int l = 0; l < kWidth; ++l) {
      if (zeros_[l] != 0) finite_ = false;
    }
  }

  SINGA_INLINE Vec operator()(Vec value) {
    zeros_ += value * 0.f;
    return value;
  }

 private:
  std::atomic<bool>& finite_;
  Vec zeros_{};
};

class Tiles {
 public:
  Tiles(const Correlation& c, int threads)
      : c_(c),
        threads_(threads),
        down_(ceil_div(c.height, 2)),
        across_(ceil_div(c.width, 2)),
        zeros_(std::max(c.channels, c.filters)) {}

  int64_t count() const { return c_.in.batch * down_ * across_; }
  int64_t batch() const {
    return ceil_div(count(),
                    ceil_div(count(), std::max(kLeastBatchTiles, kBatchFloats / std::max(c_.channels, c_.filters))));
  }

  template <class Body>
  void for_each(Range tiles, const Body& body) const {
    share_range(tiles.size(), jobs_for(tiles.size() * kPoints * c_.channels, threads_), threads_,
                [&](int64_t begin, int64_t end, int) {
                  for (int64_t row = begin; row < end; ++row) {
                    const int64_t tile = tiles.begin + row;
                    body(row,
                         Correlation::Pixel{tile / across_ / down_, tile / across_ % down_ * 2, tile % across_ * 2});
                  }
                });
  }

  // Transforms the square at each tile, moved by (dy, dx), with zeros beyond the image.
  template <int kSide, Four (*step)(Four)>
  void read(Range tiles, const Image& image, const float* data, int64_t dy, int64_t dx, const Points& to) const {
    for_each(tiles, [&](int64_t row, Correlation::Pixel p) {
      const float* pixels[kSide][kSide];
      for (int i = 0; i < kSide; ++i) {
        for (int j = 0; j < kSide; ++j) {
          const int64_t y = p.y + dy + i, x = p.x + dx + j;
          pixels[i][j] = image.contains(y, x) ? data + image.offset(p.n, y, x) : zeros_.data();
        }
      }
      float* const first = to.at(0, 0, row, 0);
      const int64_t stride = to.point_stride, channels = image.channels;
      for (int64_t channel = 0; channel < channels; channel += kWidth) {
        const Lanes lanes(channels - channel);
        transform<kSide, 4, step>([&](int i, int j) { return lanes.load(pixels[i][j] + channel); },
                                  [&](int i, int j, Vec v) { store(first + (4 * i + j) * stride + channel, v); });
      }
    });
  }

  void read_patches(Range tiles, const float* in, const Points& to) const {
    read<4, from_patch>(tiles, c_.in, in, c_.least_dy, c_.least_dx, to);
  }

 private:
  const Correlation& c_;
  const int threads_;
  const int64_t down_, across_;
  const std::vector<float> zeros_;
};

// A filter that is zero throughout gives exact zeros, and does not count.
SINGA_INLINE int64_t count_negligible(const float (&taps)[9][kWidth]) {
  int count = 0;
#pragma omp simd reduction(+ : count)
  for (int l = 0; l < kWidth; ++l) {
    float largest = 0;
#pragma GCC unroll 9
    for (int t = 0; t < 9; ++t) largest = std::max(largest, std::abs(taps[t][l]));
#pragma GCC unroll 9
    for (int t = 0; t < 9; ++t) count += std::abs(taps[t][l]) < largest * kNegligibleTap;
  }
  return count;
}

// Rows and columns are the weight's own two outer dimensions, the one of smaller stride in the columns. False if the
// filters are masked.
bool transform_filters(const Correlation& c, const float* weight, bool by_filter, const Points& points, int threads) {
  const int64_t rows = by_filter ? c.filters : c.channels;
  const int64_t columns = by_filter ? c.channels : c.filters;
  const int64_t row_stride = by_filter ? c.weight_filter : c.weight_channel;
  const int64_t stride = by_filter ? c.weight_channel : c.weight_filter;
  const int64_t by_chance = 9 * rows * columns / kWeightsPerChanceZero;
  std::atomic<int64_t> negligible = 0;
  parallel(rows, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end && negligible.load(std::memory_order_relaxed) <= by_chance; ++row) {
      for (int64_t column = 0; column < columns; column += kWidth) {
        float taps[9][kWidth] = {};
        for (int64_t l = 0; l < std::min<int64_t>(kWidth, columns - column); ++l) {
#pragma GCC unroll 9
          for (int t = 0; t < 9; ++t) taps[t][l] = weight[row * row_stride + (column + l) * stride + c.taps[t].weight];
        }
        if (const int64_t count = count_negligible(taps)) negligible += count;
        transform<3, 4, from_filter>([&](int i, int j) { return load(taps[3 * i + j]); },
                                     [&](int i, int j, Vec v) { store(points.at(i, j, row, column), v); });
      }
    }
  });
  return negligible <= by_chance;
}

// The same from packed filters. Each point's matrix is then made of panels too, one under the other.
bool transform_packed_filters(const Correlation& c, const float* weight, const Points& points, int threads) {
  const int64_t tap_stride = c.channels * kPanel;
  std::atomic<int64_t> negligible = 0;
  parallel(ceil_div(c.filters, kPanel) * c.channels, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const float* const first = weight + row / c.channels * 9 * tap_stride + row % c.channels * kPanel;
      for (int64_t column = 0; column < kPanel; column += kWidth) {
        float taps[9][kWidth];
#pragma GCC unroll 9
        for (int t = 0; t < 9; ++t) store(taps[t], load(first + t * tap_stride + column));
        if (const int64_t count = count_negligible(taps)) negligible += count;
        transform<3, 4, from_filter>([&](int i, int j) { return load(taps[3 * i + j]); },
                                     [&](int i, int j, Vec v) { store(points.at(i, j, row, column), v); });
      }
    }
  });
  return negligible <= 9 * c.channels * c.filters / kWeightsPerChanceZero;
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

bool suits_winograd(const Correlation& c) {
  const int64_t tiles = c.in.batch * ceil_div(c.height, 2) * ceil_div(c.width, 2);
  return !c.direct && c.groups == 1 && c.tap_count() == 9 && c.most_dy - c.least_dy == 2 &&
         c.most_dx - c.least_dx == 2 && c.step_y * c.step_x * c.out_step_y * c.out_step_x == 1 &&
         std::min(c.channels, c.filters) >= kLeastChannels && tiles >= kLeastTiles && std::min(c.height, c.width) >= 4;
}

bool winograd(const Correlation& c, const float* in, Filters weight, const float* bias, float* out, int threads) {
  const Tiles tiles(c, threads);
  const bool by_filter = !weight.are_packed && c.weight_channel < c.weight_filter;
  const Points filters = weight.are_packed ? Points(ceil_div(c.filters, kPanel) * c.channels, kPanel)
                         : by_filter       ? Points(c.filters, c.channels)
                                           : Points(c.channels, c.filters);
  const bool are_unmasked = weight.are_packed ? transform_packed_filters(c, weight.data, filters, threads)
                                              : transform_filters(c, weight.data, by_filter, filters, threads);
  if (!are_unmasked) return false;
  const Points patches(tiles.batch(), c.channels);
  const Points sums(tiles.batch(), c.filters);
  std::atomic<bool> finite = true;
  for (int64_t first = 0; first < tiles.count() && finite; first += tiles.batch()) {
    const Range some{first, std::min(tiles.count(), first + tiles.batch())};
    tiles.read_patches(some, in, patches);
    multiply_points(patches.matrix(), by_filter ? filters.transposed() : filters.matrix(), sums,
                    {some.size(), c.channels, c.filters}, false, threads, weight.are_packed);
    tiles.for_each(some, [&](int64_t row, Correlation::Pixel p) {
      FiniteCheck checked(finite);
      float* const to = out + c.out_offset(p);
      const float* const from = sums.at(0, 0, row, 0);
      const int64_t stride = sums.point_stride;
      const int64_t count = c.filters;
      const int64_t line = c.width * count;
      const int64_t height = c.height - p.y;
      const int64_t width = c.width - p.x;
      for (int64_t f = 0; f < count; f += kWidth) {
        const Lanes lanes(count - f);
        const Vec offset = bias ? lanes.load(bias + f) : Vec{};
        transform<4, 2, to_tile>([&](int i, int j) { return lanes.load(from + (4 * i + j) * stride + f); },
                                 [&](int i, int j, Vec v) {
                                   if (i < height && j < width)
                                     lanes.store(to + i * line + j * count + f, checked(v) + offset);
                                 });
      }
    });
  }
  return finite;
}

bool winograd_weight_grad(const Correlation& c, const float* in, const float* out_grad, float* result, int threads) {
  const Tiles tiles(c, threads);
  const Points patches(tiles.batch(), c.channels);
  const Points grads(tiles.batch(), c.filters);
  const Points sums(c.filters, c.channels);
  for (int64_t first = 0; first < tiles.count(); first += tiles.batch()) {
    const Range some{first, std::min(tiles.count(), first + tiles.batch())};
    tiles.read_patches(some, in, patches);
    tiles.read<2, from_tile>(some, c.out, out_grad, 0, 0, grads);
    multiply_points(grads.transposed(), patches.matrix(), sums, {c.filters, some.size(), c.channels}, first > 0,
                    threads);
  }
  std::atomic<bool> finite = true;
  parallel(c.filters, threads, [&](int64_t begin, int64_t end, int) {
    FiniteCheck checked(finite);
    for (int64_t f = begin; f < end; ++f) {
      for (int64_t channel = 0; channel < c.channels; channel += kWidth) {
        const Lanes lanes(c.channels - channel);
        transform<4, 3, to_filter>(
            [&](int i, int j) { return lanes.load(sums.at(i, j, f, channel)); },
            [&](int i, int j, Vec v) { lanes.store(result + (9 * f + 3 * i + j) * c.channels + channel, checked(v)); });
      }
    }
  });
  return finite && !has_weak_tap(c, result);
}

}  // namespace singa::cpu::SINGA_ISA
