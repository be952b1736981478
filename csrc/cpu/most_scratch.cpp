// Bounds on the scratch memory of each kernel, for a plan that must fit before it has ever run. In the tests, the
// executor checks each launch against them.
#include "cpu/engine.h"
#include "cpu/parallel.h"
#include "graph/ir/program.h"

namespace singa::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float), kWidestPanel = 64, kWidestVector = 16;

// Threads that share the depth each keep a result. They do so only where that is cheaper than sharing the rows.
int64_t partial_results(int64_t rows, int64_t depth, int64_t columns, int threads) {
  return std::min<int64_t>(threads - 1, 8 * depth / rows) * rows * columns * kFloat;
}

int64_t of_product(const Task& task, int threads) {
  const View &a = task.inputs[0].view, &result = task.outputs[0].view;
  const int64_t rows = a.sizes[a.rank() - 2], depth = a.sizes.back(), columns = result.sizes.back();
  const int64_t items = item_size(result.dtype) / kFloat;
  if (task.op() == Op::GroupedMatMul)
    return partial_results(1, depth, std::min(rows, 8 * depth) * columns, threads) * items;
  const bool widens = task.op() == Op::QuantizedMatMul || (item_size(a.dtype) < kFloat && rows <= kWidestVector);
  const int64_t vector = columns == 1 && item_size(a.dtype) < kFloat ? task.inputs[1].view.numel() * kFloat : 0;
  const int64_t transposed = rows <= kWidestPanel ? round_up(rows, kWidestVector) * columns * kFloat : 0;
  return (widens ? a.numel() * kFloat : 0) + vector +
         items * (transposed + partial_results(rows, depth, columns, threads));
}

int64_t of_convolution(const Task& task, int threads) {
  const bool of_weight = task.op() == Op::ConvWeightGrad;
  const View& weight = of_weight ? task.outputs[0].view : task.inputs[1].view;
  const View &in = task.inputs[0].view, &out = task.outputs[0].view;
  const int64_t taps = weight.sizes[2] * weight.sizes[3];
  const int64_t pixels = (of_weight ? in : out).numel() / (of_weight ? in : out).sizes[1];
  if (is_depthwise(task)) {
    const int64_t bytes = round_up(weight.sizes[0], kWidestVector) * taps * kFloat;
    return of_weight ? 2 * bytes * jobs_for(in.numel() / 4, threads) : bytes;
  }
  const int64_t widest = round_up(std::max(weight.sizes[0], weight.sizes[1]), 2 * kWidestVector);
  const int64_t padded = round_up(weight.sizes[0], kWidestPanel) * round_up(weight.sizes[1], kWidestPanel) * kFloat;
  const bool may_transform = taps == 9 && std::min(weight.sizes[0], weight.sizes[1]) >= kWidestVector;
  if (of_weight) {
    constexpr int64_t kPoints = 16, kBatchFloats = 48 << 10, kLeastTiles = 256, kPadding = 2048;
    const int64_t batch =
        std::min(std::max(2 * kBatchFloats, kLeastTiles * widest) * std::max(1, threads / 4), pixels * widest);
    const int64_t points = kPoints * (padded + (2 * batch + 3 * kPadding) * kFloat);
    return std::max(may_transform ? points : 0,
                    partial_results(weight.sizes[0], pixels, weight.numel() / weight.sizes[0], threads));
  }
  constexpr int64_t kPoints = 36, kPatchBytes = 3 << 20, kFewestTiles = 7, kMostTiles = 65;
  const int64_t tile = kPoints * widest * kFloat;
  const int64_t patches = tile * std::clamp(kPatchBytes / tile, kFewestTiles, kMostTiles);
  const Window& window = task.operation.attributes.as<Window>();
  const int64_t of_phase =
      out.sizes[0] * ceil_div(out.sizes[2], window.stride[0]) * ceil_div(out.sizes[3], window.stride[1]);
  const int64_t rows = task.op() == Op::ConvInputGrad ? of_phase : pixels;
  const int64_t tap_rows =
      weight.sizes[0] * weight.sizes[2] * round_up(weight.sizes[3] * weight.sizes[1], kWidestPanel);
  return std::max({may_transform ? taps * padded + threads * patches : 0,
                   task.op() == Op::ConvInputGrad ? std::min(tap_rows * kFloat, cache_budget_bytes()) : 0,
                   partial_results(rows, taps * in.sizes[1], out.sizes[1], threads)});
}

int64_t without_epilogue(const Task& task, int threads) {
  if (has(task.op(), kConvolution)) return of_convolution(task, threads);
  const View& first = (task.inputs.empty() ? task.outputs : task.inputs)[0].view;
  switch (task.op()) {
    case Op::MatMul:
    case Op::AddMatMul:
    case Op::QuantizedMatMul:
    case Op::GroupedMatMul:
      return of_product(task, threads);
    case Op::AttentionGrad: {
      const View& key = task.inputs[1].view;
      return (ceil_div(2 * threads, key.sizes[0] * key.sizes[1]) - 1) * 2 * key.numel() * kFloat;
    }
    case Op::Recurrent:
    case Op::RecurrentGrad: {
      const View& weight = task.inputs[1].view;
      return weight.sizes[0] * round_up(weight.sizes[1], kWidestPanel) * kFloat;
    }
    case Op::Sort:
      return std::min(threads * first.sizes.back(), first.numel()) * 4 * std::max(kFloat, item_size(first.dtype)) +
             threads * kCacheLine;
    case Op::Resample:
      return threads * first.sizes[1] * first.sizes[3] * kFloat;
    case Op::Reduce: {
      constexpr int64_t kTileOfTotals = 8 << 10;
      const int64_t jobs = jobs_for(first.numel(), threads_for(first.numel(), threads));
      constexpr int64_t kRowOfTotals = 64 << 10;  // see plain_sums.cpp
      return std::max(jobs == 1 ? 0 : 2 * jobs * kTileOfTotals * std::ssize(task.outputs),
                      first.distinct_bytes() > cache_budget_bytes() ? threads * kRowOfTotals : 0);
    }
    default:
      return 0;
  }
}

}  // namespace

int64_t CpuEngine::most_scratch(const Task& task, int threads) const {
  constexpr int64_t kBytesPerSum = 3 * sizeof(double), kAlignment = 4 * kCacheLine;
  const int64_t sums =
      has(task.op(), kEpilogue) ? std::ranges::count_if(task.operation.program, &Instruction::reduces) : 0;
  const int64_t bytes =
      without_epilogue(task, threads) + (sums > 0 ? threads * sums * result_matrix(task).sizes[1] * kBytesPerSum : 0);
  return bytes > 0 ? bytes + kAlignment : 0;
}

}  // namespace singa::cpu
