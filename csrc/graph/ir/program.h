// What the passes, the executor and the kernels all ask of a task's program.
#pragma once

#include "graph/ir/graph.h"

namespace singa {

// Beyond these, a program's tiles no longer fit the first-level cache, nor its streams the prefetcher.
constexpr size_t kMaxInstructions = 64;
constexpr size_t kMaxOperands = 20;

// Drops the other outputs, and the instructions and inputs that only they need.
template <class Int>
void keep_outputs(BasicTask<Int>& task, const Flags& kept);

// Which outputs depend on any of these inputs.
template <class Int>
Flags outputs_reached(const BasicTask<Int>& task, const Flags& inputs);

// The first output of a matrix product or convolution, as the matrix that an epilogue runs over.
template <class Int>
BasicView<Int> result_matrix(const BasicTask<Int>& task);

// A convolution, or one of its gradients, with one channel in each of several groups.
template <class Int>
bool is_depthwise(const BasicTask<Int>& task);

template <class Int>
bool is_reduced(const BasicTask<Int>& task, size_t output);
template <class Int>
bool gathers(const BasicTask<Int>& task);

}  // namespace singa
