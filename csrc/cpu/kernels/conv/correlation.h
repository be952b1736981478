// The geometry that the convolution kernels share. Images are dense and channels-last.
#pragma once

#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {

struct Image {
  explicit Image(const View& view)
      : batch(view.sizes[0]), channels(view.sizes[1]), height(view.sizes[2]), width(view.sizes[3]) {}

  int64_t offset(int64_t n, int64_t y, int64_t x) const { return ((n * height + y) * width + x) * channels; }
  bool contains(int64_t y, int64_t x) const { return y >= 0 && y < height && x >= 0 && x < width; }

  int64_t batch, channels, height, width;
};

// out[n, y, x, f] = sum over taps t and channels c of in[n, y * step + t.dy, x * step + t.dx, c] * w[t, c, f]
//
// A convolution is one of these. Its input gradient is one for each phase of the stride that some tap
// reaches, and each of those writes every stride-th pixel of its output.
struct Correlation {
  struct Tap {
    int64_t dy, dx;
    int64_t weight;  // offset
  };

  // Consecutive taps that are consecutive in the input too, wherever none falls on the padding.
  struct Span {
    int64_t offset;  // from the pixel that (dy, dx) = (0, 0) would read
    int64_t first_tap, taps;
  };

  struct Pixel {
    int64_t n, y, x;
  };

  static Correlation forward(const View& input, const View& weight, const View& output, const Window& window);
  static std::vector<Correlation> backward(const View& output_grad, const View& weight, const View& input_grad,
                                           const Window& window);

  int64_t pixels() const { return in.batch * height * width; }
  int64_t tap_count() const { return std::ssize(taps); }
  bool is_depthwise() const { return channels == 1 && filters == 1 && groups > 1; }
  // Whether it is a plain product of the pixels' channels with a matrix.
  bool is_pointwise() const {
    return groups == 1 && taps.size() == 1 && taps[0].dy == 0 && taps[0].dx == 0 && step_y == 1 && step_x == 1 &&
           height == in.height && width == in.width && height == out.height && width == out.width;
  }

  Pixel pixel(int64_t index) const {
    const int64_t row = index / width, n = row / height;
    return {n, row - n * height, index - row * width};
  }
  void advance(Pixel& p) const {
    if (++p.x < width) return;
    p.x = 0;
    if (++p.y == height) {
      p.y = 0;
      ++p.n;
    }
  }
  bool is_interior(const Pixel& p) const {
    return in.contains(p.y * step_y + least_dy, p.x * step_x + least_dx) &&
           in.contains(p.y * step_y + most_dy, p.x * step_x + most_dx);
  }
  bool reads(const Pixel& p, const Tap& tap) const { return in.contains(p.y * step_y + tap.dy, p.x * step_x + tap.dx); }
  int64_t in_offset(const Pixel& p) const { return in.offset(p.n, p.y * step_y, p.x * step_x); }
  int64_t tap_offset(const Tap& tap) const { return in.offset(0, tap.dy, tap.dx); }
  int64_t out_offset(const Pixel& p) const {
    return out.offset(p.n, p.y * out_step_y + out_y, p.x * out_step_x + out_x);
  }

  Image in, out;
  int64_t groups, channels, filters;  // the last two per group
  int64_t height, width;              // of the grid of pixels that it computes
  int64_t step_y = 1, step_x = 1;
  int64_t out_y = 0, out_x = 0, out_step_y = 1, out_step_x = 1;
  int64_t weight_group = 0, weight_channel = 0, weight_filter = 0;  // strides
  bool direct;                                                      // whether Winograd's method is ruled out
  std::vector<Tap> taps;
  std::vector<Span> spans;
  int64_t least_dy = 0, least_dx = 0, most_dy = 0, most_dx = 0;

 private:
  Correlation(const View& input, const View& output, const Window& window);
  void add_tap(Tap tap);
};

// The remainders by the stride, in order, of the input positions along one axis that some tap reads.
std::vector<int64_t> reached_phases(const Window& window, int axis, int64_t input_size);

// A convolution's weight, with the correlation's strides or in the form that conv_weight_format gives.
struct Filters {
  const float* data;
  bool are_packed;
};

void depthwise(std::span<const Correlation> phases, const float* in, Filters weight, const float* bias, float* out,
               Epilogue& epilogue, int threads);

// For a forward correlation.
bool has_few_channels(const Correlation& correlation);
bool suits_few_channels_forward(const Correlation& correlation);
void convolve_few_channels(const Correlation& correlation, const float* in, const float* weight, const float* bias,
                           float* out, Epilogue& epilogue, int threads);
void few_channels_weight_grad(const Correlation& correlation, const float* in, const float* out_grad, float* result,
                              int threads);

bool suits_scattering(const View& weight, const Window& window);

struct ScatteredInputGrad {
  void operator()(const float* grad, const float* weights, const float* bias, float* out, Epilogue& epilogue,
                  int threads) const;
  // Adds the runs of `count` pixels of the gradient, from column `first` on, to a row of the result.
  void add_runs(float* row, const float* runs, int64_t first, int64_t count) const;

  Image from, to;
  View weight;
  Window window;
};

bool suits_winograd(const Correlation& correlation);
bool suits_winograd_weight_grad(const Correlation& correlation);
// Whether packed 3 x 3 filters have no more zeroed taps than chance gives.
bool are_unmasked(const float* packed, const WeightFormat& format);
// These two return false if the direct form must be used after all. The first has then written nothing.
bool winograd(const Correlation& correlation, const float* in, Filters weight, const float* bias, float* out,
              Epilogue& epilogue, int threads);
bool winograd_weight_grad(const Correlation& correlation, const float* in, const float* out_grad, float* result,
                          int threads);

// The result is laid out [channel][tap].
void depthwise_weight_grad(const Correlation& correlation, const float* in, const float* out_grad, float* result,
                           int threads);

}  // namespace singa::cpu::SINGA_ISA
