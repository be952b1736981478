// Convolutions with one filter per channel, vectorised across the channels.
#include "cpu/kernels/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Neighbouring pixels computed together: they share each load of a weight and hide the latency.
constexpr int kTogether = 8;

// The taps that fall on the image at some pixel.
struct Reach {
  int64_t in, weight;  // offsets
};
using Reaches = SmallVector<Reach, 49>;

void find_reaches(const Correlation& c, Correlation::Pixel p, Reaches& reaches) {
  reaches.resize(0);
  for (int64_t t = 0; t < c.tap_count(); ++t) {
    if (c.reads(p, c.taps[t])) reaches.push_back({c.tap_offset(c.taps[t]), t * kWidth});
  }
}

template <int N>
void depthwise_pixels(const Correlation& c, Correlation::Pixel p, std::span<const Reach> reaches, const float* in,
                      const float* weights, const float* bias, float* out) {
  const int64_t channels = c.groups, taps = c.tap_count(), in_step = c.step_x * channels,
                out_step = c.out_step_x * channels;
  in += c.in_offset(p);
  out += c.out_offset(p);
  const auto run = [&](int64_t channel, Lanes lanes) __attribute__((always_inline)) {
    Vec sums[N];
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) sums[i] = bias ? lanes.load(bias + channel) : Vec{};
    for (const Reach& reach : reaches) {
      const Vec w = load(weights + channel * taps + reach.weight);
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) sums[i] = madd(lanes.load(in + reach.in + channel + i * in_step), w, sums[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) lanes.store(out + channel + i * out_step, sums[i]);
  };
  int64_t channel = 0;
  for (; channel + kWidth <= channels; channel += kWidth) run(channel, Lanes(kWidth));
  if (channel < channels) run(channel, Lanes(channels - channel));
}

}  // namespace

void depthwise(const Correlation& c, const float* in, const float* weight, const float* bias, float* out,
               Epilogue& epilogue, int threads) {
  // Packed as [vector of channels][tap][lane].
  std::vector<float> packed(round_up(c.groups, kWidth) * c.tap_count());
  for (int64_t g = 0; g < c.groups; ++g) {
    for (int64_t t = 0; t < c.tap_count(); ++t) {
      packed[(g / kWidth * c.tap_count() + t) * kWidth + g % kWidth] = weight[g * c.weight_group + c.taps[t].weight];
    }
  }
  parallel(c.in.batch * c.height, threads_for(c.pixels() * c.groups, threads),
           [&](int64_t begin, int64_t end, int part) {
             Reaches reaches;
             for (int64_t row = begin; row < end; ++row) {
               for (Correlation::Pixel p{row / c.height, row % c.height, 0}; p.x < c.width;) {
                 // Pixels of a row can go together when only rows, not columns, of their windows are padding.
                 const auto fit = [&](int64_t count) {
                   return p.x + count <= c.width && p.x * c.step_x + c.least_dx >= 0 &&
                          (p.x + count - 1) * c.step_x + c.most_dx < c.in.width;
                 };
                 const int count = fit(kTogether) ? kTogether : fit(3) ? 3 : 1;
                 find_reaches(c, p, reaches);
                 (count == kTogether ? depthwise_pixels<kTogether>
                  : count == 3       ? depthwise_pixels<3>
                                     : depthwise_pixels<1>)(c, p, reaches, in, packed.data(), bias, out);
                 p.x += count;
               }
               epilogue(part, {row * c.width, (row + 1) * c.width}, {0, c.groups});
             }
           });
}

void depthwise_weight_grad(const Correlation& c, const float* in, const float* out_grad, float* result, int threads) {
  const int64_t padded = round_up(c.groups, kWidth), size = padded * c.tap_count(), rows = c.in.batch * c.height;
  threads = static_cast<int>(std::min<int64_t>(rows, threads_for(c.pixels() * c.groups, threads)));
  std::vector<double> partials(threads * size);  // [thread][tap][channel]; each row is summed in float
  parallel(rows, threads, [&](int64_t begin, int64_t end, int part) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t t = 0; t < c.tap_count(); ++t) {
        Correlation::Pixel p{row / c.height, row % c.height, 0}, last{p.n, p.y, c.width - 1};
        while (p.x < c.width && !c.reads(p, c.taps[t])) ++p.x;
        while (last.x > p.x && !c.reads(last, c.taps[t])) --last.x;
        const int64_t count = last.x + 1 - p.x, in_step = c.step_x * c.groups;
        for (int64_t channel = 0; count > 0 && channel < c.groups; channel += kWidth) {
          const Lanes lanes(c.groups - channel);
          const float* from = in + c.in_offset(p) + c.tap_offset(c.taps[t]) + channel;
          const float* grad = out_grad + c.out_offset(p) + channel;
          const auto add = [&](int64_t x, Vec sum) {
            return madd(lanes.load(from + x * in_step), lanes.load(grad + x * c.groups), sum);
          };
          Vec a{}, b{}, d{}, e{};  // four chains hide the latency
          int64_t x = 0;
          for (; lanes.count() == kWidth && x + 4 <= count; x += 4)
            a = add(x, a), b = add(x + 1, b), d = add(x + 2, d), e = add(x + 3, e);
          for (; x < count; ++x) a = add(x, a);
          float sums[kWidth];
          store(sums, (a + b) + (d + e));
          double* totals = partials.data() + part * size + t * padded + channel;
#pragma omp simd
          for (int l = 0; l < kWidth; ++l) totals[l] += sums[l];
        }
      }
    }
  });
  for (int64_t g = 0; g < c.groups; ++g) {
    for (int64_t t = 0; t < c.tap_count(); ++t) {
      double total = 0;
      for (int part = 0; part < threads; ++part) total += partials[part * size + t * padded + g];
      result[g * c.tap_count() + t] = static_cast<float>(total);
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
