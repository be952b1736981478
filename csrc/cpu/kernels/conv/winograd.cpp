// A 3 x 3 convolution by Winograd's method. A job takes a batch of tiles through all three stages within its own cache,
// and transforms the filters as it needs them, so that they are read in their 9 taps and not in 36 points.
//
// Three things would make the result worse than the direct form's, and each is checked:
// - A zeroed tap's terms cancel only to within the other taps' rounding. Filters with such taps are refused.
// - With large tiles, a pixel that is far larger than its neighbours would show in results whose window does not hold
//   it. A batch with such a tile takes small ones.
// - An infinity would turn into NaN and spread over its tile. A batch whose result is not finite is done again
// directly.
#include <numeric>

#include "cpu/kernels/conv/winograd_transforms.h"
#include "cpu/kernels/reduction/reduce_run.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Pixel = Correlation::Pixel;

constexpr int64_t kLeastChannels = 16, kLeastPixels = 96;
// The filters are transformed this many channels at a time.
constexpr int64_t kBlock = 32;
constexpr int kMostPoints = LargeTiles::kPatch * LargeTiles::kPatch;
constexpr int64_t kMostTiles = 64;
// A thread's transformed patches take no more than this, unless one strip of tiles does.
constexpr int64_t kMostPatchBytes = 2 << 20;

// A tap this much smaller than its filter's largest is lost in that one's rounding.
constexpr float kNegligibleTap = 0x1p-22f;
// By chance, about one trained or random weight in a million is that small. A mask makes far more of them so.
constexpr int64_t kWeightsPerChanceZero = 1 << 15;
// The most that a patch's mean square may exceed that of a pixel at its centre.
constexpr float kMostUnevenness = 64;

// Filters as [panel][...][column], where a channel's tap lies at these strides.
struct FilterPanels {
  const float* at(int64_t panel, int64_t channel) const {
    return data + panel * 9 * channels * kPanel + channel * channel_stride;
  }

  // A filter that is zero throughout gives exact zeros, and does not count.
  int64_t count_negligible(int64_t panel, Range some, int64_t columns) const {
    IntVec counts{};
    for (int64_t channel = some.begin; channel < some.end; ++channel) {
      for (int64_t column = 0; column < columns; column += kWidth) {
        Vec sizes[9], largest{};
#pragma GCC unroll 9
        for (int t = 0; t < 9; ++t) {
          const Vec tap = load(at(panel, channel) + t * tap_stride + column);
          sizes[t] = reinterpret_cast<Vec>(reinterpret_cast<IntVec>(tap) & INT32_MAX);
          largest = sizes[t] > largest ? sizes[t] : largest;
        }
#pragma GCC unroll 9
        for (int t = 0; t < 9; ++t) counts -= sizes[t] < largest * kNegligibleTap;
      }
    }
    return reduce_lanes<ReduceOp::Sum, int32_t>(counts)[0];
  }

  const float* data;
  int64_t channels, channel_stride, tap_stride;
};

// One panel's columns for some channels, as [channel][tap][column], with the taps in the correlation's order.
void pack_filters(const Correlation& c, const float* weight, Range channels, int64_t columns, float* to) {
  if (columns % kWidth != 0) Panels{to, 9 * channels.size()}.clear_tail(columns);
  const float* const from = weight + channels.begin * c.weight_channel;
  // Nine taps that are consecutive in memory go forwards, or backwards for an input gradient.
  const int64_t direction = c.taps[1].weight - c.taps[0].weight;
  const bool taps_are_rows = std::abs(direction) == 1 && c.taps[8].weight - c.taps[0].weight == 8 * direction;
  if (taps_are_rows && direction == 1 && c.weight_channel == 9)
    return transpose(to, kPanel, from, c.weight_filter, 9 * channels.size(), columns);
  if (c.weight_channel == 1) {
    for (int t = 0; t < 9; ++t)
      transpose(to + t * kPanel, 9 * kPanel, from + c.taps[t].weight, c.weight_filter, channels.size(), columns);
    return;
  }
  for (int64_t channel = 0; channel < channels.size(); ++channel, to += 9 * kPanel) {
    const float* const filters = from + channel * c.weight_channel;
    if (taps_are_rows) {
      transpose(direction == 1 ? to : to + 8 * kPanel, direction * kPanel, filters, c.weight_filter, 9, columns);
      continue;
    }
    for (int t = 0; t < 9; ++t) {
      if (c.weight_filter == 1) copy_floats(to + t * kPanel, filters + c.taps[t].weight, columns);
      for (int64_t f = 0; c.weight_filter != 1 && f < columns; ++f)
        to[t * kPanel + f] = filters[f * c.weight_filter + c.taps[t].weight];
    }
  }
}

// False if the filters are masked.
bool pack_all_filters(const Correlation& c, const float* weight, float* to, int threads) {
  const FilterPanels packed{to, c.channels, 9 * kPanel, kPanel};
  const int64_t blocks = ceil_div(c.channels, kWidth);
  std::atomic<int64_t> negligible = 0;
  parallel(ceil_div(c.filters, kPanel) * blocks, threads_for(9 * c.channels * c.filters, threads),
           [&](int64_t begin, int64_t end, int) {
             for (int64_t job = begin; job < end; ++job) {
               const int64_t panel = job / blocks, columns = std::min(kPanel, c.filters - panel * kPanel);
               const Range some{job % blocks * kWidth, std::min(c.channels, (job % blocks + 1) * kWidth)};
               pack_filters(c, weight + panel * kPanel * c.weight_filter, some, columns,
                            to + (packed.at(panel, some.begin) - packed.data));
               if (const int64_t count = packed.count_negligible(panel, some, columns)) negligible += count;
             }
           });
  return negligible <= 9 * c.channels * c.filters / kWeightsPerChanceZero;
}

struct Operands {
  const Correlation& c;
  const float* in;
  FilterPanels filters;
  const float *bias, *zeros;
  float* out;
};

// Asks for the pixels of large tiles a row of a tile at a time, so that they arrive behind the products.
class TilesAhead {
 public:
  // `data` is the first of `count` channels, at the pixel that a tile at the origin begins with.
  TilesAhead(std::span<const Pixel> tiles, const Image& image, const float* data, int64_t count, int64_t turns)
      : tiles_(tiles),
        image_(image),
        data_(data),
        count_(count),
        per_turn_(ceil_div(kSide * std::ssize(tiles), turns)) {}

  void take_turn() {
    for (const int64_t end = std::min(next_ + per_turn_, kSide * std::ssize(tiles_)); next_ < end; ++next_) {
      const Pixel& tile = tiles_[next_ / kSide];
      const float* pixel = data_ + image_.offset(tile.n, tile.y + next_ % kSide, tile.x);
      for (int x = 0; x < kSide; ++x, pixel += image_.channels) {
        for (int64_t i = 0; i < count_; i += kLineFloats) prefetch_far(pixel + i);
      }
    }
  }

 private:
  static constexpr int64_t kSide = LargeTiles::kTile;

  const std::span<const Pixel> tiles_;
  const Image& image_;
  const float* const data_;
  const int64_t count_, per_turn_;
  int64_t next_ = 0;
};

// A job's tiles, in one thread's memory. The matrices of different points are padded, so that they do not share sets.
class TileBatch : Operands {
 public:
  static int64_t patch_floats(int64_t tiles, int64_t channels) {
    return ceil_div(channels, kBlock) * kMostPoints * (tiles * kBlock + kLineFloats);
  }
  static int64_t workspace_floats(int64_t tiles) {
    return LargeTiles::kPatch * (kBlock * kPanel + kLineFloats) + kMostPoints * (tiles * kPanel + kLineFloats);
  }

  TileBatch(const Operands& operands, int64_t capacity, float* patches, float* workspace)
      : Operands(operands),
        width_(std::min(kPanel, round_up(c.filters, kWidth))),
        patch_stride_(capacity * kBlock + kLineFloats),
        filter_stride_(kBlock * width_ + kLineFloats),
        sum_stride_(capacity * width_ + kLineFloats),
        patches_(patches),
        transformed_(workspace),
        sums_(workspace + LargeTiles::kPatch * filter_stride_) {}

  // False, with nothing written, if the tiles are large and one is uneven.
  template <class Method>
  bool convolve(std::span<const Pixel> tiles, Range panels, std::span<const Pixel> next = {}) const {
    for (int64_t t = 0; t < std::ssize(tiles); ++t) {
      if (!read_patch<Method>(tiles[t], t)) return false;
    }
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const int64_t columns = std::min(kPanel, c.filters - panel * kPanel);
      const int64_t turns = ceil_div(c.channels, kBlock) * Method::kPatch * Method::kPatch;
      TilesAhead results(tiles, c.out, out + panel * kPanel, columns, turns);
      TilesAhead patches(panel + 1 == panels.end ? next : next.first(0), c.in,
                         in + c.in.offset(0, c.most_dy, c.most_dx), c.channels, turns);
      multiply_points<Method>(std::ssize(tiles), panel, columns, [&] {
        results.take_turn();
        patches.take_turn();
      });
      Vec zero_times_results{};
      for (int64_t t = 0; t < std::ssize(tiles); ++t)
        zero_times_results += write_tile<Method>(tiles[t], t, panel, columns);
      if (is_finite(zero_times_results)) continue;
      for (const Pixel& tile : tiles) convolve_directly(tile, Method::kTile, panel, columns);
    }
    return true;
  }

 private:
  template <class Method>
  bool read_patch(const Pixel& tile, int64_t row) const {
    constexpr int kSide = Method::kPatch;
    const int64_t y = tile.y + c.least_dy, x = tile.x + c.least_dx, channels = c.channels, stride = patch_stride_;
    const Square<kSide> patch(c.in, in, tile.n, y, x, zeros);
    // Each result's window holds one of the four pixels at the centre, or of those nearest to them within the image.
    const float* centre[4];
    for (int k = 0; k < 4; ++k) {
      centre[k] = in + c.in.offset(tile.n, std::clamp<int64_t>(y + 2 + k / 2, 0, c.in.height - 1),
                                   std::clamp<int64_t>(x + 2 + k % 2, 0, c.in.width - 1));
    }
    Vec squares[4] = {}, central[4] = {};
    for_vectors(channels, [&](int64_t channel, Lanes lanes) __attribute__((always_inline)) {
      float* const to = patches_ + channel / kBlock * kMostPoints * stride + row * kBlock + channel % kBlock;
      const auto get = [&](int i, int j) __attribute__((always_inline)) {
        const Vec pixel = lanes.load(patch.pixels[i][j] + channel);
        if (kSide > 4) squares[i % 4] = madd(pixel, pixel, squares[i % 4]);
        return pixel;
      };
      transform<kSide, kSide, Method::from_patch>(
          get, [&](int i, int j, Vec v) __attribute__((always_inline)) { store(to + (kSide * i + j) * stride, v); });
#pragma GCC unroll 4
      for (int k = 0; kSide > 4 && k < 4; ++k) {
        const Vec pixel = lanes.load(centre[k] + channel);
        central[k] = madd(pixel, pixel, central[k]);
      }
    });
    if (kSide == 4) return true;
    const float total = reduce_lanes<ReduceOp::Sum, float>((squares[0] + squares[1]) + (squares[2] + squares[3]))[0];
    const Vec each = sum_each<float>(central);
    const float least = std::min({each[0], each[1], each[2], each[3]});
    return least > 0 && total < math::kInfinity && total <= least * (kMostPoints * kMostUnevenness);
  }

  // One row of the square of points at a time, so that little but its own sums must stay in the cache.
  template <class Method, int kRow = 0>
  void multiply_points(int64_t tiles, int64_t panel, int64_t columns, FunctionRef<void()> prefetch) const {
    constexpr int kSide = Method::kPatch;
    const int64_t stride = filter_stride_, tap_stride = filters.tap_stride;
    for (int64_t first = 0; first < c.channels; first += kBlock) {
      const int64_t depth = std::min(kBlock, c.channels - first);
      for (int64_t channel = 0; channel < depth; ++channel) {
        for (int64_t column = 0; column < columns; column += kWidth) {
          const float* const from = filters.at(panel, first + channel) + column;
          float* const to = transformed_ + channel * width_ + column;
          transform<3, kSide, Method::from_filter>(
              [&](int i, int j) __attribute__((always_inline)) { return load(from + (3 * i + j) * tap_stride); },
              [&](int i, int j, Vec v) __attribute__((always_inline)) {
                if (i == kRow) store(to + j * stride, v);
              });
        }
      }
      // The first row reads the first three taps, and the second the others. Each block's arrive a block ahead.
      const bool wraps = first + depth == c.channels;
      const float* const next = filters.at(panel + (wraps && kRow + 1 == kSide), wraps ? 0 : first + depth);
      const Range new_taps = (kRow + wraps) % kSide == 0 ? Range{0, 3} : Range{3, kRow + wraps == 1 ? 9 : 3};
      for (int j = 0; j < kSide; ++j) {
        prefetch();
        for (int64_t channel = j; channel < kBlock; channel += kSide) {
          for (int64_t t = new_taps.begin; t < new_taps.end; ++t) {
            for (int64_t column = 0; column < columns; column += kLineFloats)
              prefetch_far(next + channel * filters.channel_stride + t * tap_stride + column);
          }
        }
        const int point = kSide * kRow + j;
        const float* const patches = patches_ + (first / kBlock * kMostPoints + point) * patch_stride_;
        multiply_cached({patches, 0, kBlock, 1}, transformed_ + j * stride, width_,
                        {tiles, depth, round_up(columns, kWidth)}, sums_ + point * sum_stride_, width_, first > 0);
      }
    }
    if constexpr (kRow + 1 < kSide) multiply_points<Method, kRow + 1>(tiles, panel, columns, prefetch);
  }

  // Returns the sum of zero times each result.
  template <class Method>
  Vec write_tile(const Pixel& tile, int64_t row, int64_t panel, int64_t columns) const {
    float* const to = out + c.out_offset(tile) + panel * kPanel;
    const float* const from = sums_ + row * width_;
    const int64_t stride = sum_stride_, step = c.filters, line = c.width * step;
    const int64_t height = c.height - tile.y, width = c.width - tile.x;
    Vec zeros_so_far[2] = {};
    for (int64_t f = 0; f < columns; f += kWidth) {
      const Lanes lanes(columns - f);
      const Vec offset = bias ? lanes.load(bias + panel * kPanel + f) : Vec{};
      transform<Method::kPatch, Method::kTile, Method::to_tile>(
          [&](int i, int j)
              __attribute__((always_inline)) { return load(from + (Method::kPatch * i + j) * stride + f); },
          [&](int i, int j, Vec v) __attribute__((always_inline)) {
            if (i >= height || j >= width) return;
            zeros_so_far[j % 2] = madd(v, Vec{}, zeros_so_far[j % 2]);
            lanes.store(to + i * line + j * step + f, v + offset);
          });
    }
    return zeros_so_far[0] + zeros_so_far[1];
  }

  void convolve_directly(const Pixel& tile, int side, int64_t panel, int64_t columns) const {
    for (int64_t y = tile.y; y < std::min(c.height, tile.y + side); ++y) {
      for (int64_t x = tile.x; x < std::min(c.width, tile.x + side); ++x) {
        const Pixel pixel{tile.n, y, x};
        float* const to = out + c.out_offset(pixel) + panel * kPanel;
        copy_floats(to, bias ? bias + panel * kPanel : zeros, columns);
        for (int t = 0; t < 9; ++t) {
          const float* const from =
              c.reads(pixel, c.taps[t]) ? in + c.in_offset(pixel) + c.tap_offset(c.taps[t]) : zeros;
          multiply_cached({from, 0, 0, 1}, filters.at(panel, 0) + t * filters.tap_stride, filters.channel_stride,
                          {1, c.channels, columns}, to, 0, true);
        }
      }
    }
  }

  const int64_t width_, patch_stride_, filter_stride_, sum_stride_;
  float *const patches_, *const transformed_, *const sums_;
};

// Runs a batch of large tiles as small ones, in as many turns as its memory needs.
void convolve_in_quarters(const TileBatch& batch, const Correlation& c, std::span<const Pixel> large, int64_t capacity,
                          Range panels) {
  SmallVector<Pixel, 4 * kMostTiles> small;
  for (const auto& [n, y, x] : large) {
    for (int k = 0; k < 4; ++k) {
      const Pixel quarter{n, y + k / 2 * 2, x + k % 2 * 2};
      if (quarter.y < c.height && quarter.x < c.width) small.push_back(quarter);
    }
  }
  for (int64_t first = 0; first < std::ssize(small); first += capacity)
    batch.convolve<SmallTiles>(std::span(&small[first], std::min(capacity, std::ssize(small) - first)), panels);
}

// Calls the epilogue on each run of pixels that the tiles cover.
void finish_tiles(const Correlation& c, std::span<const Pixel> tiles, Range columns, Epilogue& epilogue, int part) {
  for (auto first = tiles.begin(), end = first; first != tiles.end(); first = end) {
    end = std::find_if(first, tiles.end(), [&](const Pixel& tile) { return tile.y != first->y || tile.n != first->n; });
    const int64_t length = std::min(c.width - first->x, (end - first) * LargeTiles::kTile);
    const int64_t height = std::min<int64_t>(c.height - first->y, LargeTiles::kTile);
    const int64_t start = (first->n * c.height + first->y) * c.width + first->x;
    if (length == c.width) epilogue(part, {start, start + height * length}, columns);
    for (int64_t y = 0; length < c.width && y < height; ++y)
      epilogue(part, {start + y * c.width, start + y * c.width + length}, columns);
  }
}

}  // namespace

bool suits_winograd(const Correlation& c) {
  const int64_t padding =
      std::max({-c.least_dy, -c.least_dx, c.height + c.most_dy - c.in.height, c.width + c.most_dx - c.in.width});
  return has_winograd_form(c, kLeastChannels) && c.pixels() >= kLeastPixels && padding <= 2;
}

bool are_unmasked(const float* packed, const WeightFormat& format) {
  const FilterPanels panels{packed, format.channels, kPanel, format.channels * kPanel};
  int64_t negligible = 0;
  for (int64_t panel = 0; panel * kPanel < format.columns; ++panel)
    negligible += panels.count_negligible(panel, {0, format.channels}, kPanel);
  return negligible <= 9 * format.channels * format.columns / kWeightsPerChanceZero;
}

bool winograd(const Correlation& c, const float* in, Filters weight, const float* bias, float* out, Epilogue& epilogue,
              int threads) {
  const int64_t panels = ceil_div(c.filters, kPanel);
  const Scratch packed(weight.are_packed ? 0 : panels * 9 * c.channels * kPanel * sizeof(float));
  if (packed && !pack_all_filters(c, weight.data, floats(packed.data()), threads)) return false;
  const FilterPanels filters = packed ? FilterPanels{floats(packed.data()), c.channels, 9 * kPanel, kPanel}
                                      : FilterPanels{weight.data, c.channels, kPanel, c.channels * kPanel};

  // A batch's sums stay in the cache.
  const int64_t down = ceil_div(c.height, LargeTiles::kTile), across = ceil_div(c.width, LargeTiles::kTile);
  const int64_t tiles = c.in.batch * down * across;
  const int64_t point_bytes = kMostPoints * sizeof(float);
  const int64_t fitting = std::min(cache_budget_bytes() * 3 / 4 / (point_bytes * std::min(kPanel, c.filters)),
                                   kMostPatchBytes / (point_bytes * c.channels));
  int64_t batches = ceil_div(tiles, std::clamp<int64_t>(fitting / kStrip * kStrip, kStrip, kMostTiles));
  // With too few batches for the threads, the panels are shared out too, and then the batches get smaller.
  constexpr int64_t kJobsPerThread = 4;
  const int64_t groups = threads == 1 || batches >= kJobsPerThread * threads
                             ? 1
                             : std::min(panels, threads / std::gcd<int64_t>(batches, threads));
  if (batches * groups < kJobsPerThread * threads)
    batches = std::max(batches, std::min(round_up(batches * groups, threads) / groups, tiles / kStrip));
  const int64_t capacity = ceil_div(tiles, batches);
  threads = std::min<int64_t>(threads, batches * groups);

  const int64_t patch_floats = TileBatch::patch_floats(capacity, c.channels);
  const Scratch patches(threads * patch_floats * sizeof(float));
  const Workspace workspace(TileBatch::workspace_floats(capacity) * sizeof(float), threads);
  const std::vector<float> zeros(std::max(c.channels, kPanel));
  const Operands operands{c, in, filters, bias, zeros.data(), out};
  share_jobs(batches * groups, threads, [&](int64_t job, int part) {
    const Range some{split_point(panels, groups, job % groups), split_point(panels, groups, job % groups + 1)};
    const auto start = [&](int64_t batch) { return split_point(tiles, batches, std::min(batch, batches)); };
    const int64_t first = start(job / groups), count = start(job / groups + 1) - first;
    SmallVector<Pixel, 2 * kMostTiles> origins;  // with those of the batch that this thread is likely to take next
    for (int64_t t = first; t < start(job / groups + 2); ++t)
      origins.push_back({t / across / down, t / across % down * LargeTiles::kTile, t % across * LargeTiles::kTile});
    const std::span<const Pixel> mine(origins.begin(), count), next(origins.begin() + count, origins.end());
    const TileBatch batch(operands, capacity, floats(patches.data()) + part * patch_floats, floats(workspace[part]));
    if (!batch.convolve<LargeTiles>(mine, some, next)) convolve_in_quarters(batch, c, mine, capacity, some);
    finish_tiles(c, mine, {some.begin * kPanel, std::min(c.filters, some.end * kPanel)}, epilogue, part);
  });
  return true;
}

}  // namespace singa::cpu::SINGA_ISA
