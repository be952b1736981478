// A network's first layer: the convolution of an image with a few channels, and its weight's gradient.
//
// A tap has too few channels to be a run of the usual product. So a job copies a band of the image with its padding,
// and one loop goes through a table of offsets into that: over the taps, or for the gradient over the pixels.
#include "cpu/kernels/conv/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int64_t kMostChannels = 4, kMostDepth = 256, kMostFilters = 128;
// With more filters, the usual product hides the cost of its runs.
constexpr int64_t kMostFiltersForward = 32;
// A band's result stays in cache for the epilogue, and its sums are short enough for floats.
constexpr int64_t kBandPixels = 512;
constexpr int64_t kMostBandFloats = 64 << 10;
constexpr int kRows = kRegisters == 32 ? 8 : 6;

// sums[r][v] += the sum over k of image[rows[r] + offsets[k]] * b[k * stride + v * kWidth]
template <int V>
SINGA_INLINE void add_products(Vec (&sums)[kRows][V], const float* image, const int32_t* rows, const int32_t* offsets,
                               int64_t count, const float* b, int64_t stride, Lanes last) {
  const float* a[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) a[r] = image + rows[r];
  for (int64_t k = 0; k < count; ++k, b += stride) {
    Vec across[V];
#pragma GCC unroll 2
    for (int v = 0; v < V; ++v) across[v] = v < V - 1 ? load(b + v * kWidth) : last.load(b + v * kWidth);
    const int64_t offset = offsets[k];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec down = broadcast(a[r][offset]);
#pragma GCC unroll 2
      for (int v = 0; v < V; ++v) sums[r][v] = madd(down, across[v], sums[r][v]);
    }
  }
}

// Calls body<V>(first filter, lanes of the last vector) for pieces of one or two vectors.
template <class Body>
SINGA_INLINE void for_filters(int64_t filters, const Body& body) {
  for (int64_t f = 0; f < filters; f += 2 * kWidth) {
    filters - f > kWidth ? body.template operator()<2>(f, Lanes(filters - f - kWidth))
                         : body.template operator()<1>(f, Lanes(filters - f));
  }
}

// Some rows of the result, and what they read.
class Bands {
 public:
  Bands(const Correlation& c, int threads)
      : c_(c),
        pitch_(((c.width - 1) * c.step_x + c.most_dx - c.least_dx + 1) * c.channels),
        height_(std::clamp<int64_t>(std::min(kBandPixels / c.width, c.in.batch * c.height / threads), 1, c.height)) {}

  int64_t count() const { return c_.in.batch * ceil_div(c_.height, height_); }
  int64_t floats() const { return ((height_ - 1) * c_.step_y + c_.most_dy - c_.least_dy + 1) * pitch_; }

  // Offsets into a band. Each table has a strip's worth of zeros after it.
  std::vector<int32_t> pixel_offsets() const {
    std::vector<int32_t> offsets(height_ * c_.width + kRows);
    for (int64_t y = 0, p = 0; y < height_; ++y) {
      for (int64_t x = 0; x < c_.width; ++x) offsets[p++] = y * c_.step_y * pitch_ + x * c_.step_x * c_.channels;
    }
    return offsets;
  }

  std::vector<int32_t> tap_offsets() const {
    std::vector<int32_t> offsets;
    for (const Correlation::Tap& tap : c_.taps) {
      for (int64_t channel = 0; channel < c_.channels; ++channel)
        offsets.push_back((tap.dy - c_.least_dy) * pitch_ + (tap.dx - c_.least_dx) * c_.channels + channel);
    }
    offsets.resize(offsets.size() + kRows);
    return offsets;
  }

  // Returns the band's pixels in the result.
  Range copy(int64_t band, const float* in, float* to) const {
    const int64_t per_image = ceil_div(c_.height, height_), n = band / per_image, first = band % per_image * height_;
    const int64_t end = std::min(c_.height, first + height_);
    const int64_t left = std::min(pitch_, -c_.least_dx * c_.channels);
    const int64_t length = std::min(pitch_ - left, c_.in.width * c_.channels);
    for (int64_t y = first * c_.step_y + c_.least_dy; y <= (end - 1) * c_.step_y + c_.most_dy; ++y, to += pitch_) {
      std::fill_n(to, pitch_, 0.f);
      if (y >= 0 && y < c_.in.height) copy_floats(to + left, in + c_.in.offset(n, y, 0), length);
    }
    return {(n * c_.height + first) * c_.width, (n * c_.height + end) * c_.width};
  }

 private:
  const Correlation& c_;
  const int64_t pitch_, height_;
};

}  // namespace

bool has_few_channels(const Correlation& c) {
  return c.groups == 1 && c.channels <= kMostChannels && c.tap_count() > 1 && c.filters <= kMostFilters &&
         c.tap_count() * c.channels <= kMostDepth && Bands(c, 1).floats() <= kMostBandFloats;
}

bool suits_few_channels_forward(const Correlation& c) {
  return c.filters <= kMostFiltersForward && has_few_channels(c);
}

void convolve_few_channels(const Correlation& c, const float* in, const float* weight, const float* bias, float* out,
                           Epilogue& epilogue, int threads) {
  const int64_t depth = c.tap_count() * c.channels, filters = c.filters;
  threads = threads_for(c.pixels() * depth, threads);
  const Bands bands(c, threads);
  const std::vector<int32_t> pixels = bands.pixel_offsets(), taps = bands.tap_offsets();
  const int64_t stride = round_up(filters, kWidth);
  alignas(64) float packed[kMostDepth * kMostFiltersForward];
  for (int64_t k = 0; k < depth; ++k) {
    const float* from = weight + c.taps[k / c.channels].weight + k % c.channels * c.weight_channel;
    for (int64_t f = 0; f < stride; ++f) packed[k * stride + f] = f < filters ? from[f * c.weight_filter] : 0;
  }
  const Workspace workspace(bands.floats() * sizeof(float), threads);
  share_jobs(bands.count(), threads, [&](int64_t band, int part) {
    float* const image = floats(workspace[part]);
    const Range mine = bands.copy(band, in, image);
    for (int64_t p = 0; p < mine.size(); p += kRows) {
      for_filters(filters, [&]<int V>(int64_t f, Lanes last) __attribute__((always_inline)) {
        Vec sums[kRows][V] = {};
        add_products(sums, image, &pixels[p], taps.data(), depth, packed + f, stride, Lanes(kWidth));
#pragma GCC unroll 2
        for (int v = 0; v < V; ++v) {
          const Lanes lanes = v < V - 1 ? Lanes(kWidth) : last;
          const Vec shift = bias ? lanes.load(bias + f + v * kWidth) : Vec{};
#pragma GCC unroll 8
          for (int r = 0; r < kRows; ++r) {
            if (p + r < mine.size())
              lanes.store(out + (mine.begin + p + r) * filters + f + v * kWidth, sums[r][v] + shift);
          }
        }
      });
    }
    epilogue(part, mine, {0, filters});
  });
}

void few_channels_weight_grad(const Correlation& c, const float* in, const float* out_grad, float* result,
                              int threads) {
  const int64_t depth = c.tap_count() * c.channels, filters = c.filters, stride = round_up(filters, kWidth);
  threads = threads_for(c.pixels() * depth, threads);
  const Bands bands(c, threads);
  threads = std::min<int64_t>(threads, bands.count());
  const std::vector<int32_t> pixels = bands.pixel_offsets(), taps = bands.tap_offsets();
  const int64_t totals_bytes = round_up(depth, kRows) * stride * sizeof(double);
  const Workspace workspace(totals_bytes + bands.floats() * sizeof(float), threads);
  parallel(bands.count(), threads, [&](int64_t begin, int64_t end, int part) {
    double* const totals = reinterpret_cast<double*>(workspace[part]);
    float* const image = floats(workspace[part] + totals_bytes);
    std::fill_n(totals, totals_bytes / sizeof(double), 0.);
    for (int64_t band = begin; band < end; ++band) {
      const Range mine = bands.copy(band, in, image);
      const float* const grad = out_grad + mine.begin * filters;
      for (int64_t first = 0; first < mine.size(); first += kBandPixels) {
        const int64_t count = std::min(kBandPixels, mine.size() - first);
        for (int64_t k = 0; k < depth; k += kRows) {
          for_filters(filters, [&]<int V>(int64_t f, Lanes last) __attribute__((always_inline)) {
            Vec sums[kRows][V] = {};
            add_products(sums, image, &taps[k], &pixels[first], count, grad + first * filters + f, filters, last);
            float tile[kRows][V * kWidth];
#pragma GCC unroll 16
            for (int i = 0; i < kRows * V; ++i) store(&tile[i / V][i % V * kWidth], sums[i / V][i % V]);
            for (int r = 0; r < kRows; ++r) {
#pragma omp simd
              for (int i = 0; i < V * kWidth; ++i) totals[(k + r) * stride + f + i] += tile[r][i];
            }
          });
        }
      }
    }
  });
  parallel(depth, threads_for(threads * depth * filters, threads), [&](int64_t begin, int64_t end, int) {
    double* const totals = reinterpret_cast<double*>(workspace[0]);
    for (int part = 1; part < threads; ++part) {
      const double* const more = reinterpret_cast<const double*>(workspace[part]);
      for (int64_t i = begin * stride; i < end * stride; ++i) totals[i] += more[i];
    }
    for (int64_t k = begin; k < end; ++k) {
      for (int64_t f = 0; f < filters; ++f) result[f * depth + k] = static_cast<float>(totals[k * stride + f]);
    }
  });
}

}  // namespace singa::cpu::SINGA_ISA
