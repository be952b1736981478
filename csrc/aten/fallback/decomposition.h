// A second chance for a call that no recorder takes, before it falls back. A decomposition rewrites calls with complex
// or sparse tensors, or with unusual indices, as calls that recorders do take.
#pragma once

#include "aten/native.h"

namespace singa::aten {

// Registers the rule for each of the space-separated overloads, which may have several. It returns as a recorder does,
// but is given tensors of any device, layout and dtype.
struct Decomposition {
  Decomposition(std::string_view overloads, const Recorder& rule);
};

// Returns whether a rule took the call, and has replaced its arguments with its results.
bool decompose(const c10::OperatorHandle& op, torch::jit::Stack& stack);

// Whether it is a dense tensor of ours, on which our kernels compute.
inline bool is_plain(const Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         is_computable(tensor);
}

}  // namespace singa::aten
