// A convolution's input gradient where the input's channels would fill their vectors badly.
//
// The columns of the product are a whole row of taps with their channels. Each pixel of the output's gradient gives one
// such run, which is added to the pixels that it was made from. A job is a band of the result's rows.
#include "cpu/kernels/conv/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int64_t kChunkPixels = kStrip * kStripGroup;
constexpr int64_t kMostRun = 256;

}  // namespace

bool suits_scattering(const View& weight, const Window& window) {
  const int64_t channels = weight.sizes[1], run = weight.sizes[3] * channels;
  const int64_t packed_bytes = weight.sizes[0] * weight.sizes[2] * round_up(run, kPanel) * sizeof(float);
  // It must save a quarter of the vectors, to pay for the additions.
  const bool saves = 4 * round_up(run, kWidth) <= 3 * weight.sizes[3] * round_up(channels, kWidth);
  return window.groups == 1 && window.dilation[1] == 1 && saves && run <= kMostRun &&
         packed_bytes <= cache_budget_bytes();
}

void ScatteredInputGrad::operator()(const float* grad, const float* weights, const float* bias, float* out,
                                    Epilogue& epilogue, int threads) const {
  const int64_t filters = from.channels, channels = to.channels, run = window.kernel[1] * channels;
  const int64_t pitch = round_up(run, kWidth), tap_row_size = filters * round_up(run, kPanel);
  const Scratch packed(window.kernel[0] * tap_row_size * sizeof(float));
  const auto panels = [&](int64_t i) { return Panels{floats(packed.data()) + i * tap_row_size, filters}; };
  for (int64_t i = 0; i < window.kernel[0]; ++i) {
    panels(i).clear_tail(run);
    for (int64_t n = 0; n < run; ++n) {
      const float* const column =
          weights + n % channels * weight.strides[1] + i * weight.strides[2] + n / channels * weight.strides[3];
      for (int64_t f = 0; f < filters; ++f) *panels(i).at(f, n) = column[f * weight.strides[0]];
    }
  }

  const int64_t line = to.offset(0, 1, 0), stride = window.stride[0];
  threads = threads_for(from.offset(from.batch, 0, 0) * window.kernel[0] * pitch / kWidth, threads);
  const int64_t bands = std::clamp(
      std::max(ceil_div(2 * threads, to.batch), ceil_div(4 * to.height * line * sizeof(float), cache_budget_bytes())),
      int64_t{1}, to.height);
  const Workspace workspace(kChunkPixels * pitch * sizeof(float), threads);
  share_jobs(to.batch * bands, threads, [&](int64_t job, int part) {
    const int64_t n = job / bands;
    const Range band{split_point(to.height, bands, job % bands), split_point(to.height, bands, job % bands + 1)};
    float* const runs = floats(workspace[part]);
    float* const image = out + to.offset(n, 0, 0);
    std::fill(image + band.begin * line, image + band.end * line, 0.f);
    for (int64_t p = band.begin * to.width; bias && p < band.end * to.width; ++p)
      std::copy_n(bias, channels, image + p * channels);
    for (int64_t i = 0; i < window.kernel[0]; ++i) {
      const int64_t dy = i * window.dilation[0] - window.padding[0];
      const auto first_row_from = [&](int64_t y) {
        return std::min(ceil_div(std::max<int64_t>(y - dy, 0), stride), from.height);
      };
      const int64_t end = first_row_from(band.end) * from.width;
      int64_t y = first_row_from(band.begin), x = 0;
      for (int64_t first = y * from.width; first < end; first += kChunkPixels) {
        const int64_t count = std::min(kChunkPixels, end - first);
        multiply_packed({grad + from.offset(n, 0, first), 0, filters, 1}, panels(i), {count, filters, pitch}, runs,
                        pitch, false);
        for (int64_t p = 0; p < count;) {
          const int64_t pixels = std::min(count - p, from.width - x);
          add_runs(image + (y * stride + dy) * line, runs + p * pitch, x, pixels);
          p += pixels;
          x = (x + pixels) % from.width;
          y += x == 0;
        }
      }
    }
    epilogue(part, {(n * to.height + band.begin) * to.width, (n * to.height + band.end) * to.width}, {0, channels});
  });
}

// Each vector of a row is summed in a register, because runs that overlap would stall on each other's stores.
void ScatteredInputGrad::add_runs(float* row, const float* runs, int64_t first, int64_t count) const {
  const int64_t channels = to.channels, taps = window.kernel[1], stride = window.stride[1];
  const int64_t pitch = round_up(taps * channels, kWidth), left = first * stride - window.padding[1];
  const int64_t end = std::min(to.width, left + (count - 1) * stride + taps);
  // The latest run that reaches pixel x, and the tap with which it does.
  int64_t x = std::max<int64_t>(left, 0), latest = std::min((x - left) / stride, count - 1);
  for (; x < end; ++x) {
    latest += latest + 1 < count && x - left == (latest + 1) * stride;
    const int64_t tap = x - left - latest * stride;
    for (int64_t c = 0; c < channels; c += kWidth) {
      const Lanes lanes(channels - c);
      Vec sum = lanes.load(row + x * channels + c);
      for (int64_t p = latest, t = tap; p >= 0 && t < taps; --p, t += stride)
        sum += lanes.load(runs + p * pitch + t * channels + c);
      lanes.store(row + x * channels + c, sum);
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
