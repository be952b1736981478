// The sums of a float matrix's rows or columns, where it is too large for the caches and nothing is fused in. Several
// rows are read at once, since one stream does not keep a core's memory requests busy.
#include "cpu/kernels/reduction/plain_sums.h"

#include "cpu/kernels/reduction/reduce_run.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int kStreams = 4;
constexpr int64_t kFloatsAhead = 512;
// No more terms than this are added in float, in each lane.
constexpr int64_t kTermsInFloat = 64;
constexpr int64_t kLeastColumns = 256, kMostSummedColumns = 8192;

struct Sums {
  int64_t rows, columns, pitch, output_stride;

  void of_rows(const float* data, float* output, int64_t begin, int64_t end) const {
    // Each stream goes through a part of its own, so that it is one long run of memory.
    const int64_t part = ceil_div(end - begin, kStreams);
    for (int64_t r = 0; r < part; ++r) {
      int64_t numbers[kStreams];
      for (int s = 0; s < kStreams; ++s) numbers[s] = std::min(begin + s * part + r, end - 1);
      double totals[kStreams] = {};
      for (int64_t first = 0; first < columns; first += kTermsInFloat * kWidth) {
        Vec sums[kStreams] = {};
        for_vectors(std::min(kTermsInFloat * kWidth, columns - first),
                    [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
#pragma GCC unroll 4
                      for (int s = 0; s < kStreams; ++s) {
                        const float* const from = data + numbers[s] * pitch + first + i;
                        prefetch_far(from + kFloatsAhead);
                        sums[s] += lanes.load(from);
                      }
                    });
        const Vec each = sum_each<float>(sums);
        for (int s = 0; s < kStreams; ++s) totals[s] += each[s];
      }
      for (int s = 0; s < kStreams; ++s) output[numbers[s] * output_stride] = static_cast<float>(totals[s]);
    }
  }

  void of_columns(const float* data, double* totals, int64_t begin, int64_t end) const {
    std::fill_n(totals, columns, 0.0);
    const int64_t part = (end - begin) / kStreams, apart = part * pitch;
    for (int64_t r = 0; r < part; ++r) {
      const float* row = data + (begin + r) * pitch;
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i)
        totals[i] += (row[i] + row[apart + i]) + (row[2 * apart + i] + row[3 * apart + i]);
    }
    for (int64_t r = begin + kStreams * part; r < end; ++r) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) totals[i] += data[r * pitch + i];
    }
  }
};

}  // namespace

Kernel plain_sums_kernel(const Task& task) {
  const Program& program = task.operation.program;
  if (task.inputs.size() != 1 || program.size() != 2 || program[0].kind != Instruction::Kind::Load ||
      ReduceOp{program[1].function} != ReduceOp::Sum || task.inputs[0].view.dtype != DType::F32 ||
      task.outputs[0].view.dtype != DType::F32 || task.inputs[0].view.distinct_bytes() <= cache_budget_bytes())
    return {};
  const Tiling tiling(task, kMaxTileElements);
  const TileStrides from = tiling.strides[0], to = tiling.strides[1];
  const Sums sums{tiling.rows, tiling.columns, from.row, to.row + to.column};
  if (tiling.elements != sums.rows * sums.columns || from.column != 1 || (to.row == 0) == (to.column == 0) ||
      std::min(sums.rows, sums.columns) < kLeastColumns || (to.row == 0 && sums.columns > kMostSummedColumns))
    return {};
  return [sums, keeps_rows = to.row != 0](const Arguments& arguments) {
    const auto* data = reinterpret_cast<const float*>(arguments.inputs[0]);
    auto* output = reinterpret_cast<float*>(arguments.outputs[0]);
    const int threads = threads_for(sums.rows * sums.columns, arguments.threads);
    if (keeps_rows)
      return parallel(sums.rows, threads,
                      [&](int64_t begin, int64_t end, int) { sums.of_rows(data, output, begin, end); });
    const Scratch scratch(threads * sums.columns * sizeof(double));
    auto* totals = reinterpret_cast<double*>(scratch.data());
    parallel(threads, threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t part = begin; part < end; ++part)
        sums.of_columns(data, totals + part * sums.columns, split_point(sums.rows, threads, part),
                        split_point(sums.rows, threads, part + 1));
    });
    parallel(sums.columns, threads_for(threads * sums.columns, threads), [&](int64_t begin, int64_t end, int) {
      for (int64_t part = 1; part < threads; ++part) {
        for (int64_t i = begin; i < end; ++i) totals[i] += totals[part * sums.columns + i];
      }
      for (int64_t i = begin; i < end; ++i) output[i * sums.output_stride] = static_cast<float>(totals[i]);
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
