// Ops whose device-independent PyTorch kernel needs steering before it can serve singa.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "aten/fallback/fallback.h"
#include "aten/storage.h"

namespace singa::aten {
namespace {

constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

// These read their tensors' data through the raw pointer. The fallback gives them host memory.
constexpr const char* kRawReaders[] = {
    "choose_qparams_optimized", "_saturate_weight_to_fp16", "_sobol_engine_initialize_state_",
    "_sobol_engine_scramble_",  "_sobol_engine_ff_",        "_sobol_engine_draw"};

// These do the same with the lengths of packed sequences, which belong on the host.
constexpr const char* kPackedSequenceOps[] = {"lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data"};

void check_batch_sizes(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor& batch_sizes = torch::jit::peek(*stack, 1, op.schema().arguments().size()).toTensor();
  TORCH_CHECK(batch_sizes.is_cpu(), op.schema().name(), ": batch_sizes should always be on CPU, and is on ",
              batch_sizes.device());
  op.redispatchBoxed(kCpu, stack);  // reaches the composite kernel, which has no CPU rival
}

// Attention would otherwise arrive decomposed, and store its score matrix. The CPU's choice names
// PyTorch's fused CPU kernel, which then comes to the fallback.
[[maybe_unused]] const bool fused_attention =
    (at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(at::native::_fused_sdp_choice_cpp), true);

void register_guards(torch::Library& library) {
  for (const char* name : kPackedSequenceOps)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&check_batch_sizes>());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { register_guards(library); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  register_guards(library);
  for (const char* name : kRawReaders) library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  library.impl("_fused_sdp_choice", at::native::_fused_sdp_choice_cpp);
}

}  // namespace singa::aten
