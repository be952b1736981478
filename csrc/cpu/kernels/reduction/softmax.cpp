// Softmax and its logarithm over contiguous rows. A row is read from memory once. The output may be the input.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/reduction/reduce_run.h"
#include "cpu/kernels/streaming.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Exponentials are summed in float within a piece, and in double across pieces.
constexpr int64_t kPiece = 256;

// The exponentials of a longer row would not stay in cache until they are streamed.
constexpr int64_t kLongestStreamed = 32 << 10;

// With `staged`, the result is streamed, and the exponentials wait there.
void softmax_row(float* out, const float* in, int64_t length, bool logarithm, float* staged) {
  const float largest = reduce_run<ReduceOp::Max>(in, length);
  double total = 0;
  for (int64_t start = 0; start < length; start += kPiece) {
    const int64_t count = std::min(kPiece, length - start);
    float piece[kPiece];
    float* powers = logarithm ? piece : (staged ? staged : out) + start;
    // The next row arrives, and this one's result gets its cache lines, behind the arithmetic.
    for (int64_t i = start; i < start + count; i += kLineFloats) {
      prefetch_far(in + length + i);
      if (!staged) prefetch_far(out + (logarithm ? 0 : length) + i);
    }
    if (logarithm) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) powers[i] = math::exp_term(in[start + i] - largest);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) powers[i] = math::exp(in[start + i] - largest);
    }
    total += reduce_run<ReduceOp::Sum>(powers, count);
  }
  if (logarithm) {
    const float shift = std::log(static_cast<float>(total));
    if (staged)
      return stream_vectors(out, length, [&](int64_t i, Lanes lanes) { return lanes.load(in + i) - largest - shift; });
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[i] = in[i] - largest - shift;
  } else {
    const float scale = static_cast<float>(1 / total);
    if (staged)
      return stream_vectors(out, length, [&](int64_t i, Lanes lanes) { return lanes.load(staged + i) * scale; });
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[i] *= scale;
  }
}

}  // namespace

Kernel softmax_kernel(const Task& task, const InputAliases& aliases) {
  const View& view = task.inputs[0].view;
  const int64_t length = view.sizes[view.rank() - 1];
  const int64_t rows = view.numel() / length;
  const bool logarithm = task.operation.attributes.as<SoftmaxOptions>().logarithm;
  const bool streams =
      aliases[0] < 0 && is_worth_streaming(view.distinct_bytes()) && (logarithm || length <= kLongestStreamed);
  return [=](const Arguments& arguments) {
    const int threads = threads_for(rows * length, arguments.threads, kGrain / 4);
    const Workspace workspace(streams ? kLongestStreamed * sizeof(float) : 0, threads);
    share_range(rows, jobs_for(rows * length, threads), threads, [&](int64_t begin, int64_t end, int part) {
      for (int64_t r = begin; r < end; ++r) {
        softmax_row(floats(arguments.outputs[0]) + r * length, floats(arguments.inputs[0]) + r * length, length,
                    logarithm, streams ? floats(workspace[part]) : nullptr);
      }
      if (streams) end_streaming();
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
