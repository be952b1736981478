// Convolutions with one filter per channel, vectorised across the channels.
#include "cpu/kernels/conv/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Neighbouring pixels computed together: they share each load, and hide the latency.
constexpr int kTogether = 8;

// Up to kTogether pixels of a row, and the runs of taps that fall on the image for any of them. A run is K taps that
// read consecutive pixels, so each pixel that it reads is loaded once. With a K of one, any taps and stride will do.
template <int K, int S>
struct PixelGroup {
  static constexpr int kLoads = (kTogether - 1) * S + K;

  struct TapRun {
    int64_t in, weight;  // offsets
    uint32_t present;    // a bit for each load that is needed, and lies within the image
  };

  void move_to(const Correlation& c, Correlation::Pixel p) {
    first = p;
    count = std::min<int64_t>(kTogether, c.width - p.x);
    const int64_t step = K == 1 ? c.step_x : 1;
    load_step = step * c.groups;
    runs.resize(0);
    for (int64_t t = 0; t < c.tap_count(); t += K) {
      const int64_t y = p.y * c.step_y + c.taps[t].dy, x = p.x * c.step_x + c.taps[t].dx;
      if (y < 0 || y >= c.in.height || x >= c.in.width) continue;
      const int64_t begin = x < 0 ? ceil_div(-x, step) : 0;
      const int64_t end = std::min((count - 1) * S + K, ceil_div(c.in.width - x, step));
      if (begin < end) runs.push_back({c.in.offset(p.n, y, x), t * kWidth, (1u << end) - (1u << begin)});
    }
  }

  // Calls body(pixel, tap, vector) for each product of a run.
  template <class Body>
  SINGA_INLINE void for_products(const TapRun& run, const float* in, Lanes lanes, const Body& body) const {
    const auto visit = [&](uint32_t present) __attribute__((always_inline)) {
      const float* from = in + run.in;
#pragma GCC unroll 20
      for (int j = 0; j < kLoads; ++j, from += load_step) {
        if (!(present >> j & 1)) continue;
        const Vec pixel = lanes.load(from);
#pragma GCC unroll 7
        for (int k = 0; k < K; ++k) {
          if (j >= k && (j - k) % S == 0 && (j - k) / S < kTogether) body((j - k) / S, k, pixel);
        }
      }
    };
    constexpr uint32_t kAll = (1u << kLoads) - 1;
    run.present == kAll ? visit(kAll) : visit(run.present);
  }

  Correlation::Pixel first;
  int64_t count, load_step;
  SmallVector<TapRun, 16> runs;
};

// Calls body<K, S>() with the longest runs that there is a kernel for.
template <class Body>
void with_runs(const Correlation& c, const Body& body) {
  const auto has_runs = [&](int64_t length, int64_t step) {
    bool all = c.step_x == step && c.tap_count() % length == 0;
    for (int64_t t = 0; all && t < c.tap_count(); ++t) {
      const Correlation::Tap& first = c.taps[t - t % length];
      all = c.taps[t].dy == first.dy && c.taps[t].dx == first.dx + t % length;
    }
    return all;
  };
  if (has_runs(7, 1)) return body.template operator()<7, 1>();
  if (has_runs(5, 1)) return body.template operator()<5, 1>();
  if (has_runs(5, 2)) return body.template operator()<5, 2>();
  if (has_runs(3, 1)) return body.template operator()<3, 1>();
  if (has_runs(3, 2)) return body.template operator()<3, 2>();
  body.template operator()<1, 1>();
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

template <int K, int S>
void depthwise_row(const Correlation& c, int64_t row, const float* in, const float* weights, const float* bias,
                   float* out) {
  const int64_t channels = c.groups, taps = c.tap_count(), out_step = c.out_step_x * channels;
  NextRow next(c, row, in, out);
  PixelGroup<K, S> group;
  for (int64_t x = 0; x < c.width; x += kTogether) {
    group.move_to(c, {row / c.height, row % c.height, x});
    float* const to = out + c.out_offset(group.first);
    const int64_t count = group.count;
    for (int64_t channel = 0; channel < channels; channel += kWidth) {
      const Lanes lanes(channels - channel);
      next.prefetch(count * kWidth);
      Vec sums[kTogether];
#pragma GCC unroll 8
      for (Vec& sum : sums) sum = bias ? lanes.load(bias + channel) : Vec{};
      for (const auto& run : group.runs) {
        Vec w[K];
#pragma GCC unroll 7
        for (int k = 0; k < K; ++k) w[k] = load(weights + channel * taps + run.weight + k * kWidth);
        group.for_products(run, in + channel, lanes, [&](int i, int k, Vec pixel) __attribute__((always_inline)) {
          sums[i] = madd(pixel, w[k], sums[i]);
        });
      }
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) {
        if (i < count) lanes.store(to + channel + i * out_step, sums[i]);
      }
    }
  }
}

// Adds a row's share of the weights' gradient to `sums`.
template <int K, int S>
void add_products(const Correlation& c, int64_t row, const float* in, const float* out_grad, float* sums) {
  const int64_t channels = c.groups, taps = c.tap_count();
  NextRow next(c, row, in, out_grad);
  PixelGroup<K, S> group;
  for (int64_t x = 0; x < c.width; x += kTogether) {
    group.move_to(c, {row / c.height, row % c.height, x});
    const float* const from = out_grad + c.out_offset(group.first);
    const int64_t count = group.count;
    for (int64_t channel = 0; channel < channels; channel += kWidth) {
      const Lanes lanes(channels - channel);
      next.prefetch(count * kWidth);
      Vec grads[kTogether];
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) grads[i] = i < count ? lanes.load(from + channel + i * channels) : Vec{};
      for (const auto& run : group.runs) {
        float* const sum = sums + channel * taps + run.weight;
        Vec chains[K] = {};
        group.for_products(run, in + channel, lanes, [&](int i, int k, Vec pixel) __attribute__((always_inline)) {
          if (i < count) chains[k] = madd(pixel, grads[i], chains[k]);
        });
#pragma GCC unroll 7
        for (int k = 0; k < K; ++k) store(sum + k * kWidth, load(sum + k * kWidth) + chains[k]);
      }
    }
  }
}

// Weights are packed as [vector of channels][tap][lane].
int64_t packed_position(const Correlation& c, int64_t channel, int64_t tap) {
  return (channel / kWidth * c.tap_count() + tap) * kWidth + channel % kWidth;
}

}  // namespace

void depthwise(std::span<const Correlation> phases, const float* in, Filters weight, const float* bias, float* out,
               Epilogue& epilogue, int threads) {
  struct Prepared {
    const float* weights;
    decltype(&depthwise_row<1, 1>) convolve_row;
  };
  const Correlation& first = phases[0];  // which has the most rows
  const int64_t padded = weight.are_packed ? 0 : round_up(first.groups, kWidth);
  int64_t taps = 0, work = 0;
  for (const Correlation& c : phases) {
    taps += c.tap_count();
    work += c.pixels() * c.groups * ceil_div(c.tap_count(), 4);
  }
  const Scratch memory(padded * taps * sizeof(float));
  float* packed = floats(memory.data());
  std::fill_n(packed, padded * taps, 0.f);
  SmallVector<Prepared, 4> prepared;
  for (const Correlation& c : phases) {
    for (int64_t g = 0; !weight.are_packed && g < c.groups; ++g) {
      for (int64_t t = 0; t < c.tap_count(); ++t)
        packed[packed_position(c, g, t)] = weight.data[g * c.weight_group + c.taps[t].weight];
    }
    with_runs(c, [&]<int K, int S>() {
      prepared.push_back({weight.are_packed ? weight.data : packed, depthwise_row<K, S>});
    });
    packed += padded * c.tap_count();
  }
  threads = threads_for(work, threads);
  // The phases take turns at each row, so that the memory that they share is fetched once.
  share_range(first.in.batch * first.height, jobs_for(work, threads), threads,
              [&](int64_t begin, int64_t end, int part) {
                for (int64_t row = begin; row < end; ++row) {
                  const int64_t n = row / first.height, y = row - n * first.height;
                  for (size_t p = 0; p < phases.size(); ++p) {
                    if (y < phases[p].height)
                      prepared[p].convolve_row(phases[p], n * phases[p].height + y, in, prepared[p].weights, bias, out);
                  }
                  epilogue(part, {row * first.width, (row + 1) * first.width}, {0, first.groups});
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
  decltype(&add_products<1, 1>) add_row = nullptr;
  with_runs(c, [&]<int K, int S>() { add_row = add_products<K, S>; });
  const Workspace workspace(size * sizeof(float), threads);
  share_jobs(jobs, threads, [&](int64_t job, int part) {
    const int64_t begin = split_point(rows, jobs, job);
    const int64_t end = split_point(rows, jobs, job + 1);
    float* const sums = floats(workspace[part]);
    std::fill_n(sums, size, 0.f);
    std::fill_n(partials + job * size, size, 0.);
    const int64_t period = ceil_div(kFloatPixels, c.width);
    for (int64_t row = begin; row < end; ++row) {
      add_row(c, row, in, out_grad, sums);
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
