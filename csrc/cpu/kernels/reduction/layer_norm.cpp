// Layer norm over contiguous rows. A row is read from memory once. The result may be the input.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/reduction/reduce_run.h"
#include "cpu/kernels/streaming.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Terms are summed in float within a piece, and in double across pieces.
constexpr int64_t kPiece = 1024;

struct Deviations {
  double sum = 0, squares = 0;
};

// The sum corrects what the rounding of `centre` has cost, so a mean far from zero loses no accuracy.
Deviations deviations_from(float centre, const float* row, int64_t length, const float* next) {
  Deviations totals;
  for (int64_t start = 0; start < length; start += kPiece) {
    Vec sums[2] = {};
    for_vectors(std::min(kPiece, length - start), [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
      prefetch_far(next + start + i);
      const Vec deviation = lane_numbers<float>() < lanes.count() ? lanes.load(row + start + i) - centre : Vec{};
      sums[0] += deviation;
      sums[1] = madd(deviation, deviation, sums[1]);
    });
    const Vec both = sum_each<float>(sums);
    totals.sum += both[0];
    totals.squares += both[1];
  }
  return totals;
}

}  // namespace

Kernel layer_norm_kernel(const Task& task, const InputAliases& aliases) {
  const int64_t length = task.inputs[1].view.numel();
  const int64_t rows = task.inputs[0].view.numel() / length;
  const bool streams = aliases[0] < 0 && is_worth_streaming(task.outputs[0].view.distinct_bytes());
  return [=, first_scalar = task.first_scalar](const Arguments& arguments) {
    const double eps = arguments.scalars[first_scalar].real;
    const float *const weight = floats(arguments.inputs[1]), *const bias = floats(arguments.inputs[2]);
    const int threads = threads_for(rows * length, arguments.threads, kGrain / 4);
    share_range(rows, jobs_for(rows * length, threads), threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t r = begin; r < end; ++r) {
        const float* const in = floats(arguments.inputs[0]) + r * length;
        float* const out = floats(arguments.outputs[0]) + r * length;
        double total = 0;
        for (int64_t start = 0; start < length; start += kPiece)
          total += reduce_run<ReduceOp::Sum>(in + start, std::min(kPiece, length - start));
        const float centre = static_cast<float>(total / length);
        const auto [sum, squares] = deviations_from(centre, in, length, in + length);
        const double shift = sum / length;
        const float rest = static_cast<float>(shift);
        const float rstd = 1 / std::sqrt(static_cast<float>(math::max(squares / length - shift * shift, 0.) + eps));
        const auto normalized = [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
          return madd((lanes.load(in + i) - centre - rest) * rstd, lanes.load(weight + i), lanes.load(bias + i));
        };
        if (streams) {
          stream_vectors(out, length, normalized);
        } else {
          for_vectors(length, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
            prefetch_far(out + length + i);
            lanes.store(out + i, normalized(i, lanes));
          });
        }
        floats(arguments.outputs[1])[r] = std::isfinite(rest) ? centre + rest : centre;
        floats(arguments.outputs[2])[r] = rstd;
      }
      if (streams) end_streaming();
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
