// The largest or least of each contiguous row, and its first position. Only the piece that holds it is read again.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/reduction/reduce_run.h"

namespace singa::cpu::SINGA_ISA {
namespace {

template <ReduceOp F>
int64_t position_of_extreme(const float* row, int64_t length) {
  constexpr int64_t kPiece = 256, kAhead = 1024;
  float best = identity<F, float>();
  int64_t first = 0;
  for (int64_t start = 0; start < length && best == best; start += kPiece) {
    for (int64_t i = 0; i < kPiece; i += kLineFloats) prefetch_far(row + start + kAhead + i);
    const float found = combine<F>(best, reduce_run<F>(row + start, std::min(kPiece, length - start)));
    if (std::exchange(best, found) != found) first = start;
  }
  int32_t within = kPiece;
#pragma omp simd reduction(min : within)
  for (int32_t i = 0; i < static_cast<int32_t>(std::min(kPiece, length - first)); ++i) {
    const float value = row[first + i];
    within = std::min<int32_t>(within, (value == best) | (value != value) ? i : kPiece);
  }
  return first + within;
}

}  // namespace

Kernel extreme_kernel(const Task& task, const InputAliases&) {
  const int64_t rows = task.outputs[0].view.numel();
  const int64_t length = task.inputs[0].view.numel() / rows;
  const bool largest = task.operation.attributes.as<Sorting>().descending;
  return [=](const Arguments& arguments) {
    const int threads = threads_for(rows * length, arguments.threads);
    share_range(rows, jobs_for(rows * length, threads), threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t r = begin; r < end; ++r) {
        const float* const row = floats(arguments.inputs[0]) + r * length;
        const int64_t position =
            largest ? position_of_extreme<ReduceOp::Max>(row, length) : position_of_extreme<ReduceOp::Min>(row, length);
        floats(arguments.outputs[0])[r] = row[position];
        reinterpret_cast<int64_t*>(arguments.outputs[1])[r] = position;
      }
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
