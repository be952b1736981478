// What attention's kernels share. Operands are [batch, head, position, feature] with contiguous features. Several heads
// of queries may share one head of keys.
#pragma once

#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {

// One head's rows of floats.
struct Rows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row) const { return {(*this)[row], 0, stride, 1}; }
  Matrix transposed_from(int64_t row) const { return {(*this)[row], 0, 1, stride}; }
};

// A task's shapes and options.
struct AttentionShape {
  enum Operand { kQuery, kKey, kValue, kResultGrad, kResult, kLogSums };

  struct Strides {
    int64_t batch, head, row, group;  // the last is how many heads of queries share one of its heads
    DType dtype;
  };

  explicit AttentionShape(const Task& task)
      : rule(task.operation.attributes.as<AttentionOptions>()),
        first_scalar(task.first_scalar),
        first_output(task.inputs.size()),
        batch(task.inputs[kQuery].view.sizes[0]),
        heads(task.inputs[kQuery].view.sizes[1]),
        queries(task.inputs[kQuery].view.sizes[2]),
        keys(task.inputs[kKey].view.sizes[2]),
        width(task.inputs[kQuery].view.sizes[3]) {
    for (const std::vector<Use>* uses : {&task.inputs, &task.outputs}) {
      for (const auto& [value, view] : *uses)
        operands.push_back({view.strides[0], view.strides[1], view.strides[2], heads / view.sizes[1], view.dtype});
    }
  }

  // `head` is of the queries, and is counted across the batch.
  char* head_of(const Arguments& arguments, size_t operand, int64_t head) const {
    const Strides& s = operands[operand];
    if (operand < arguments.pitches.size() && arguments.pitches[operand] > 0)
      return arguments.inputs[operand] + head / s.group * arguments.pitches[operand];
    return arguments.inputs[operand] + (head / heads * s.batch + head % heads / s.group * s.head) * item_size(s.dtype);
  }
  Rows rows(const Arguments& arguments, size_t operand, int64_t head) const {
    return {floats(head_of(arguments, operand, head)), operands[operand].row};
  }
  size_t mask() const { return first_output - 1; }
  int64_t keys_seen_by(int64_t query) const { return rule.causal ? std::min(query + 1, keys) : keys; }
  float scale(const Arguments& arguments) const { return static_cast<float>(arguments.scalars[first_scalar].real); }

  AttentionOptions rule;
  int first_scalar;
  size_t first_output;
  int64_t batch, heads, queries, keys, width;
  SmallVector<Strides, 10> operands;
};

SINGA_INLINE Vec exponentials(Vec x) {
  return each_lane(x, [](float lane) __attribute__((always_inline)) { return math::exp_term(lane); });
}

// A NaN score is passed over here, and shows in its exponential.
SINGA_INLINE Vec larger(Vec score, Vec most) { return score > most ? score : most; }

// For decoding, without dropout. Keys lie along the lanes.
void attend_one_by_one(const AttentionShape& shape, const Arguments& arguments);

}  // namespace singa::cpu::SINGA_ISA
