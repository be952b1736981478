// A rough model of a kernel's time on one core. It depends on shapes alone, so what is decided by it repeats.
#pragma once

#include "graph/ir/operation.h"

namespace singa {

// For a node or a task, by the direct method. Attention counts as if it had no mask.
double multiply_adds(const auto& work) {
  const Op op = work.operation.op;
  const auto count = [](const auto& operand) { return static_cast<double>(operand.view.numel()); };
  if (op == Op::MatMul || op == Op::AddMatMul || op == Op::QuantizedMatMul)
    return count(work.outputs[0]) * work.inputs[0].view.sizes.back();
  if (op == Op::GroupedMatMul) return count(work.inputs[0]) * work.inputs[1].view.sizes.back();
  if (has(op, kConvolution)) {
    const auto& weight = op == Op::ConvWeightGrad ? work.outputs[0] : work.inputs[1];
    const auto& output = op == Op::Conv ? work.outputs[0] : work.inputs[0];
    return count(output) * count(weight) / weight.view.sizes[0];
  }
  if (op == Op::Attention || op == Op::AttentionGrad) {
    const auto& key = work.inputs[1].view;
    return count(work.inputs[0]) * key.sizes[key.rank() - 2] * (op == Op::Attention ? 2 : 5);
  }
  if (op == Op::Recurrent || op == Op::RecurrentGrad) return count(work.inputs[0]) * work.inputs[1].view.sizes.back();
  return 0;
}

// For a node or a task. It is good to a factor of a few, and is zero for a host call.
int64_t estimated_nanoseconds(const auto& work) {
  // In a nanosecond. The first is for one instruction of a program, and the last for data that is not in cache.
  constexpr double kElements = 24, kMultiplyAdds = 40, kBytes = 40;
  constexpr double kLaunch = 100, kOtherElement = 1, kInRow = 0.3, kLongest = 1e12, kWithSoftmax = 1.5;
  const Op op = work.operation.op;
  if (is_host_call(op)) return 0;
  const auto count = [](const auto& operand) { return static_cast<double>(operand.view.numel()); };
  const auto& first = work.outputs[0];
  double time = kLaunch + count(first) * std::ssize(work.operation.program) / kElements;
  if (!runs_program(op)) {
    const double products = multiply_adds(work) / kMultiplyAdds;
    time += op == Op::Attention || op == Op::AttentionGrad ? kWithSoftmax * products : products;
    if (op == Op::MatMul || op == Op::QuantizedMatMul)
      time += count(work.inputs[1]) * item_size(work.inputs[1].view.dtype) / kBytes;
    if (products == 0)
      time += count(work.inputs.empty() ? first : work.inputs[0]) * (has(op, kInPlace) ? kInRow : kOtherElement);
  }
  return static_cast<int64_t>(std::min(time, kLongest));
}

}  // namespace singa
