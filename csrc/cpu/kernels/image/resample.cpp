// Upsampling, padding and their gradients. Source rows are blended into one, and then its pixels are.
#include "cpu/kernels/conv/correlation.h"
#include "graph/math/resample_taps.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// to[i] = the sum over the taps of weight * from[source * stride + i]
SINGA_INLINE void blend_with(float* to, const float* from, int64_t stride, const auto& taps, int64_t count) {
  const float zero = taps.empty() ? 0.f : -0.f;  // a lone tap keeps the sign of a zero
  const int64_t scalars = count % kWidth < kWidth / 2 ? count % kWidth : 0;
  for_vectors(count - scalars, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
    Vec sum = broadcast(zero);
    for (const Taps::Tap& tap : taps)
      sum = madd(lanes.load(from + tap.source * stride + i), broadcast(tap.weight), sum);
    lanes.store(to + i, sum);
  });
  for (int64_t i = count - scalars; i < count; ++i) {
    float sum = zero;
    for (const Taps::Tap& tap : taps) sum = math::madd(from[tap.source * stride + i], tap.weight, sum);
    to[i] = sum;
  }
}

// The usual numbers of taps stay in registers.
SINGA_INLINE void blend(float* to, const float* from, int64_t stride, std::span<const Taps::Tap> t, int64_t count) {
  if (t.size() == 1) return blend_with(to, from, stride, std::array{t[0]}, count);
  if (t.size() == 2) return blend_with(to, from, stride, std::array{t[0], t[1]}, count);
  if (t.size() == 4) return blend_with(to, from, stride, std::array{t[0], t[1], t[2], t[3]}, count);
  blend_with(to, from, stride, t, count);
}

}  // namespace

Kernel resample_kernel(const Task& task, const InputAliases&) {
  const auto rule = task.operation.attributes.as<Resampling>();
  const Image in(task.inputs[0].view), out(task.outputs[0].view);
  return [in, out, down = Taps(rule, 0, in.height, out.height),
          across = Taps(rule, 1, in.width, out.width)](const Arguments& arguments) {
    const int64_t line = in.offset(0, 1, 0);
    const int64_t rows = out.batch * out.height;
    const int threads =
        threads_for(std::max(in.offset(in.batch, 0, 0), out.offset(out.batch, 0, 0)), arguments.threads);
    const Scratch lines(in.height > 1 || out.height > 1 ? std::min<int64_t>(rows, threads) * line * sizeof(float) : 0);
    // A few long rows, as of a signal, are cut into pieces.
    const int64_t pieces = lines ? 1 : ceil_div(threads, rows);
    parallel(rows * pieces, threads, [&](int64_t begin, int64_t end, int part) {
      for (int64_t job = begin; job < end; ++job) {
        const int64_t n = job / pieces / out.height;
        const int64_t y = job / pieces % out.height;
        const int64_t piece = job % pieces;
        const float* source = floats(arguments.inputs[0]) + in.offset(n, 0, 0);
        if (down[y].size() == 1 && down[y][0].weight == 1) {
          source += down[y][0].source * line;
        } else {
          float* blended = floats(lines.data()) + part * line;
          blend(blended, source, line, down[y], line);
          source = blended;
        }
        float* result = floats(arguments.outputs[0]) + out.offset(n, y, 0);
        const int64_t stop = split_point(out.width, pieces, piece + 1);
        for (int64_t x = split_point(out.width, pieces, piece); x < stop; ++x)
          blend(result + x * in.channels, source, in.channels, across[x], in.channels);
      }
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
