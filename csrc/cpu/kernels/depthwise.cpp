// Convolutions with one filter per channel, vectorised across the channels.
#include "cpu/kernels/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Neighbouring pixels computed together: they share each load of a weight and hide the latency.
constexpr int kTogether = 4;

template <int N>
SINGA_INLINE void depthwise_pixels(const Correlation& c, Correlation::Pixel p, bool interior, const float* in,
                                   const float* weights, const float* bias, float* out) {
  const int64_t in_step = c.step_x * c.groups, out_step = c.out_step_x * c.groups;
  in += c.in_offset(p);
  out += c.out_offset(p);
  for (int64_t channel = 0; channel < c.groups; channel += kWidth) {
    const Lanes lanes(c.groups - channel);
    Vec sums[N];
    for (Vec& sum : sums) sum = bias ? lanes.load(bias + channel) : Vec{};
    const float* weight = weights + channel * c.tap_count();
    for (const Correlation::Tap& tap : c.taps) {
      const Vec w = load(std::exchange(weight, weight + kWidth));
      if (!interior && !c.reads(p, tap)) continue;
      const float* from = in + c.tap_offset(tap) + channel;
      for (int i = 0; i < N; ++i) sums[i] = madd(lanes.load(from + i * in_step), w, sums[i]);
    }
    for (int i = 0; i < N; ++i) lanes.store(out + channel + i * out_step, sums[i]);
  }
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
             for (int64_t row = begin; row < end; ++row) {
               for (Correlation::Pixel p{row / c.height, row % c.height, 0}; p.x < c.width;) {
                 const Correlation::Pixel last{p.n, p.y, p.x + kTogether - 1};
                 // Pixels of a row can go together when only rows, not columns, of their windows are padding.
                 const bool together =
                     last.x < c.width && p.x * c.step_x + c.least_dx >= 0 && last.x * c.step_x + c.most_dx < c.in.width;
                 if (together && c.is_interior(p)) {
                   depthwise_pixels<kTogether>(c, p, true, in, packed.data(), bias, out);
                 } else if (together) {
                   depthwise_pixels<kTogether>(c, p, false, in, packed.data(), bias, out);
                 } else {
                   depthwise_pixels<1>(c, p, false, in, packed.data(), bias, out);
                 }
                 p.x += together ? kTogether : 1;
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
          Vec even{}, odd{};
          int64_t x = 0;
          for (; x + 1 < count; x += 2) even = add(x, even), odd = add(x + 1, odd);
          if (x < count) even = add(x, even);
          float sums[kWidth];
          store(sums, even + odd);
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
