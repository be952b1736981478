// Autocast, with the lists of ops that PyTorch keeps for CUDA.
#include <ATen/autocast_mode.h>

#include "aten/fallback/fallback.h"
#include "aten/storage.h"

namespace singa::aten {
namespace {

enum class Policy {
  LowerPrecision,
  Float,
  FloatResult,  // through the op's dtype argument, unless the caller gave one
  Widest,
};

template <Policy policy>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const std::span<c10::IValue> arguments(stack->end() - declared.size(), stack->end());
  if constexpr (policy == Policy::FloatResult) {
    c10::IValue& dtype = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), the_device.type())) dtype = at::kFloat;
  } else {
    at::ScalarType dtype = policy == Policy::Float ? at::kFloat : at::autocast::get_autocast_dtype(the_device.type());
    for (size_t i = 0; policy == Policy::Widest && i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (at::autocast::is_eligible(tensor, the_device.type()))
          dtype = c10::promoteTypes(dtype, tensor.scalar_type());
      });
    }
    for (c10::IValue& argument : arguments) {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, the_device.type());
      });
    }
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  void (*kernel)(torch::Library&, const char*) = nullptr;
#define SINGA_USE(policy)                                                          \
  kernel = [](torch::Library& to, const char* name) {                              \
    to.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<policy>>()); \
  };
#define SINGA_OP(name, ...) kernel(library, #name __VA_OPT__("." #__VA_ARGS__));
  SINGA_USE(Policy::LowerPrecision)
  AT_FORALL_LOWER_PRECISION_FP(SINGA_OP)
  SINGA_USE(Policy::Float)
  AT_FORALL_FP32(SINGA_OP)
  SINGA_OP(binary_cross_entropy)  // CUDA refuses it; the CPU does this
  SINGA_OP(norm, Scalar)
  SINGA_OP(norm, ScalarOpt_dim)
  SINGA_USE(Policy::FloatResult)
  AT_FORALL_FP32_SET_OPT_DTYPE(SINGA_OP)
  SINGA_USE(Policy::Widest)
  AT_FORALL_PROMOTE(SINGA_OP)
#undef SINGA_OP
#undef SINGA_USE
}

}  // namespace singa::aten
