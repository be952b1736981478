// Convolutions with one filter per channel, vectorised across the channels.
#include "cpu/kernels/conv/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Neighbouring pixels computed together: they share each load of a weight and hide the latency.
constexpr int kTogether = 8;

// The taps that fall on the image at some pixel.
struct WindowRange {
  int64_t in, weight;  // offsets
};
using Reaches = SmallVector<WindowRange, 49>;

void find_reaches(const Correlation& c, Correlation::Pixel p, Reaches& reaches) {
  reaches.resize(0);
  for (int64_t t = 0; t < c.tap_count(); ++t) {
    if (c.reads(p, c.taps[t])) reaches.push_back({c.tap_offset(c.taps[t]), t * kWidth});
  }
}

// What the next row of pixels reads and this one did not, and where it writes.
class NextRow {
 public:
  NextRow(const Correlation& c, int64_t row, const float* in, const float* out)
      : reads_(c.step_y * c.step_x),
        writes_(c.out_step_x),
        in_(in + c.in.offset(row / c.height, row % c.height * c.step_y + c.most_dy + 1, 0),
            c.in.offset(0, c.step_y, 0)),
        out_(out + c.out.offset(row / c.height, (row % c.height + 1) * c.out_step_y + c.out_y, 0),
             c.out.offset(0, 1, 0)) {}

  // In step with this many elements of the present row.
  SINGA_INLINE void prefetch(int64_t count) {
    in_.advance(count * reads_);
    out_.advance(count * writes_);
  }

 private:
  int64_t reads_, writes_;
  Lookahead in_, out_;
};

template <int N>
void depthwise_pixels(const Correlation& c, Correlation::Pixel p, std::span<const WindowRange> reaches, const float* in,
                      const float* weights, const float* bias, float* out, NextRow& next) {
  const int64_t channels = c.groups;
  const int64_t taps = c.tap_count();
  const int64_t in_step = c.step_x * channels;
  const int64_t out_step = c.out_step_x * channels;
  in += c.in_offset(p);
  out += c.out_offset(p);
  for_vectors(channels, [&](int64_t channel, Lanes lanes) __attribute__((always_inline)) {
    next.prefetch(N * kWidth);
    Vec sums[N];
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) sums[i] = bias ? lanes.load(bias + channel) : Vec{};
    for (const WindowRange& reach : reaches) {
      const Vec w = load(weights + channel * taps + reach.weight);
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i) sums[i] = madd(lanes.load(in + reach.in + channel + i * in_step), w, sums[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) lanes.store(out + channel + i * out_step, sums[i]);
  });
}

// Adds these pixels' share of the weights' gradient to `sums`.
template <int N>
void add_products(const Correlation& c, Correlation::Pixel p, std::span<const WindowRange> reaches, const float* in,
                  const float* out_grad, float* sums, NextRow& next) {
  const int64_t channels = c.groups;
  const int64_t taps = c.tap_count();
  const int64_t in_step = c.step_x * channels;
  in += c.in_offset(p);
  out_grad += c.out_offset(p);
  for_vectors(channels, [&](int64_t channel, Lanes lanes) __attribute__((always_inline)) {
    next.prefetch(N * kWidth);
    Vec grads[N];
#pragma GCC unroll 8
    for (int i = 0; i < N; ++i) grads[i] = lanes.load(out_grad + channel + i * channels);
    for (const WindowRange& reach : reaches) {
      float* const sum = sums + channel * taps + reach.weight;
      Vec chains[2] = {load(sum)};
#pragma GCC unroll 8
      for (int i = 0; i < N; ++i)
        chains[i % 2] = madd(lanes.load(in + reach.in + channel + i * in_step), grads[i], chains[i % 2]);
      store(sum, chains[0] + chains[1]);
    }
  });
}

// Calls body<N>(first pixel, reaches) for runs of N pixels that make up a row. Pixels can go together when
// only rows, not columns, of their windows are padding.
template <class Body>
void for_pixels(const Correlation& c, int64_t row, const Body& body) {
  Reaches reaches;
  Correlation::Pixel p{row / c.height, row % c.height, 0};
  const auto fit = [&](int64_t count) {
    return p.x + count <= c.width && p.x * c.step_x + c.least_dx >= 0 &&
           (p.x + count - 1) * c.step_x + c.most_dx < c.in.width;
  };
  while (p.x < c.width) {
    find_reaches(c, p, reaches);
    for (; fit(kTogether); p.x += kTogether) body.template operator()<kTogether>(p, reaches);
    for (; fit(3); p.x += 3) body.template operator()<3>(p, reaches);
    for (; fit(2); p.x += 2) body.template operator()<2>(p, reaches);
    if (p.x == c.width) break;
    find_reaches(c, p, reaches);
    body.template operator()<1>(p, reaches);
    ++p.x;
  }
}

// Weights are packed as [vector of channels][tap][lane].
int64_t packed_position(const Correlation& c, int64_t channel, int64_t tap) {
  return (channel / kWidth * c.tap_count() + tap) * kWidth + channel % kWidth;
}

}  // namespace

void depthwise(const Correlation& c, const float* in, Filters weight, const float* bias, float* out, Epilogue& epilogue,
               int threads) {
  const int64_t size = weight.are_packed ? 0 : round_up(c.groups, kWidth) * c.tap_count();
  const Scratch memory(size * sizeof(float));
  std::fill_n(floats(memory.data()), size, 0.f);
  for (int64_t g = 0; !weight.are_packed && g < c.groups; ++g) {
    for (int64_t t = 0; t < c.tap_count(); ++t)
      floats(memory.data())[packed_position(c, g, t)] = weight.data[g * c.weight_group + c.taps[t].weight];
  }
  const float* const packed = weight.are_packed ? weight.data : floats(memory.data());
  threads = threads_for(c.pixels() * c.groups, threads);
  share_range(c.in.batch * c.height, jobs_for(c.pixels() * c.groups, threads), threads,
              [&](int64_t begin, int64_t end, int part) {
                for (int64_t row = begin; row < end; ++row) {
                  NextRow next(c, row, in, out);
                  for_pixels(c, row, [&]<int N>(Correlation::Pixel p, const Reaches& reaches) {
                    depthwise_pixels<N>(c, p, reaches, in, packed, bias, out, next);
                  });
                  epilogue(part, {row * c.width, (row + 1) * c.width}, {0, c.groups});
                }
              });
}

void depthwise_weight_grad(const Correlation& c, const float* in, const float* out_grad, float* result, int threads) {
  constexpr int64_t kFloatPixels = 512;  // about this many are summed in float, and those sums in double
  const int64_t size = round_up(c.groups, kWidth) * c.tap_count();
  const int64_t rows = c.in.batch * c.height;
  threads = threads_for(c.pixels() * c.groups, threads);
  const int64_t jobs = std::min(rows, jobs_for(c.pixels() * c.groups / 4, threads));
  const Scratch memory(jobs * size * sizeof(double));
  double* const partials = reinterpret_cast<double*>(memory.data());  // for each job, as the packed weights
  const Workspace workspace(size * sizeof(float), threads);
  share_jobs(jobs, threads, [&](int64_t job, int part) {
    const int64_t begin = split_point(rows, jobs, job);
    const int64_t end = split_point(rows, jobs, job + 1);
    float* const sums = floats(workspace[part]);
    std::fill_n(sums, size, 0.f);
    std::fill_n(partials + job * size, size, 0.);
    const int64_t period = ceil_div(kFloatPixels, c.width);
    for (int64_t row = begin; row < end; ++row) {
      NextRow next(c, row, in, out_grad);
      for_pixels(c, row, [&]<int N>(Correlation::Pixel p, const Reaches& reaches) {
        add_products<N>(c, p, reaches, in, out_grad, sums, next);
      });
      if ((end - 1 - row) % period != 0) continue;
      for (int64_t i = 0; i < size; ++i) partials[job * size + i] += std::exchange(sums[i], 0.f);
    }
  });
  // Threads take vectors of channels, so each weight's sum has the jobs' order.
  parallel(ceil_div(c.groups, kWidth), threads_for(jobs * size, threads), [&](int64_t begin, int64_t end, int) {
    const Range mine{packed_position(c, begin * kWidth, 0), packed_position(c, end * kWidth, 0)};
    for (int64_t job = 1; job < jobs; ++job) {
      for (int64_t i = mine.begin; i < mine.end; ++i) partials[i] += partials[job * size + i];
    }
    for (int64_t g = begin * kWidth; g < std::min(c.groups, end * kWidth); ++g) {
      for (int64_t t = 0; t < c.tap_count(); ++t)
        result[g * c.tap_count() + t] = static_cast<float>(partials[packed_position(c, g, t)]);
    }
  });
}

}  // namespace singa::cpu::SINGA_ISA
