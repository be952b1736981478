// Softmax and its logarithm over contiguous rows. A row is read from memory once. The output may be the input.
#include "cpu/kernels/fold.h"
#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Exponentials are summed in float within a piece, and in double across pieces.
constexpr int64_t kPiece = 512;

void softmax_row(float* out, const float* in, int64_t length, bool logarithm) {
  const float largest = fold_run<Fold::Max>(in, length);
  double total = 0;
  for (int64_t start = 0; start < length; start += kPiece) {
    const int64_t count = std::min(kPiece, length - start);
    float piece[kPiece];
    float* powers = logarithm ? piece : out + start;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) powers[i] = math::exp(in[start + i] - largest);
    total += fold_run<Fold::Sum>(powers, count);
  }
  if (logarithm) {
    const float shift = std::log(static_cast<float>(total));
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[i] = in[i] - largest - shift;
  } else {
    const float scale = static_cast<float>(1 / total);
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) out[i] *= scale;
  }
}

}  // namespace

Kernel softmax_kernel(const Task& task) {
  const View& view = task.inputs[0].view;
  const int64_t length = view.sizes[view.rank() - 1], rows = view.numel() / length;
  const bool logarithm = task.operation.attributes[0];
  return [=](const Arguments& arguments) {
    parallel(rows, threads_for(rows * length, arguments.threads, kGrain / 4), [&](int64_t begin, int64_t end, int) {
      for (int64_t r = begin; r < end; ++r) {
        softmax_row(floats(arguments.outputs[0]) + r * length, floats(arguments.inputs[0]) + r * length, length,
                    logarithm);
      }
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
