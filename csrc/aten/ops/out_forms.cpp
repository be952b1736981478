// The out= and in-place forms of the ops outside the elementwise table. Each calls the functional form and copies its
// results, and fusion removes most of those copies.
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include "aten/fallback/fallback.h"
#include "aten/native.h"

namespace singa::aten {
namespace {

struct OutForm {
  const char* functional;
  const char* out;
  const char* in_place = nullptr;
};

// A functional form must have a recorder. Without one, PyTorch would compose it of the out= form.
// clang-format off
constexpr OutForm kOutForms[] = {
    {"sum.dim_IntList",     "sum.IntList_out"},
    {"mean.dim",            "mean.out"},
    {"prod.dim_int",        "prod.int_out"},
    {"amax",                "amax.out"},
    {"amin",                "amin.out"},
    {"aminmax",             "aminmax.out"},
    {"max",                 "max.unary_out"},
    {"min",                 "min.unary_out"},
    {"max.dim",             "max.dim_max"},
    {"min.dim",             "min.dim_min"},
    {"argmax",              "argmax.out"},
    {"argmin",              "argmin.out"},
    {"any",                 "any.all_out"},
    {"any.dim",             "any.out"},
    {"any.dims",            "any.dims_out"},
    {"all",                 "all.all_out"},
    {"all.dim",             "all.out"},
    {"all.dims",            "all.dims_out"},
    {"var.correction",      "var.correction_out"},
    {"std.correction",      "std.correction_out"},
    {"linalg_vector_norm",  "linalg_vector_norm.out"},
    {"cumsum",              "cumsum.out", "cumsum_"},
    {"_softmax",            "_softmax.out"},
    {"_log_softmax",        "_log_softmax.out"},
    {"topk",                "topk.values"},
    {"sort.stable",         "sort.values_stable"},
    {"isin.Tensor_Tensor",  "isin.Tensor_Tensor_out"},
    {"cat",                 "cat.out"},
    {"tril",                "tril.out", "tril_"},
    {"triu",                "triu.out", "triu_"},
    {"gather",              "gather.out"},
    {"index_select",        "index_select.out"},
    {"index_add",           "index_add.out"},
    {"index_copy",          "index_copy.out"},
    {"scatter.src",         "scatter.src_out"},
    {"scatter.value",       "scatter.value_out"},
    {"scatter_add",         "scatter_add.out"},
    {"scatter_reduce.two",  "scatter_reduce.two_out"},
    {"masked_select",       "masked_select.out"},
    {"nonzero",             "nonzero.out"},
    {"searchsorted.Tensor", "searchsorted.Tensor_out"},
    {"bucketize.Tensor",    "bucketize.Tensor_out"},
    {"bmm",                 "bmm.out"},
    {"addmm",               "addmm.out", "addmm_"},
    {"baddbmm",             "baddbmm.out", "baddbmm_"},
};
// clang-format on

bool record_and_copy(const c10::OperatorHandle& functional, bool in_place, Call& call) {
  const size_t count = functional.schema().arguments().size();
  torch::jit::Stack stack;
  TensorRefs outs;
  for (size_t i = 0; i < call.size(); ++i) i < count ? stack.push_back(call[i]) : outs.push_back(call.tensor(i));
  bool overlaps = false;
  for (const Tensor& out : outs) {
    for (const c10::IValue& input : stack)
      for_each_tensor(input, [&](const Tensor& tensor) { overlaps |= tensor.is_alias_of(out); });
  }
  if (in_place) outs.push_back(call.tensor(0));
  for (const Tensor& out : outs) overlaps |= at::has_internal_overlap(out) == at::MemOverlap::Yes;
  if (overlaps) return false;

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  functional.callBoxed(stack);
  // An `out` of another dtype raises in some ops, and in others sets the dtype that they compute in.
  const auto can_hold = [&](const Tensor& out, const c10::IValue& result) {
    return out.dtype() == result.toTensor().dtype() && (!in_place || out.sizes() == result.toTensor().sizes());
  };
  if (!std::equal(outs.begin(), outs.end(), stack.begin(), can_hold)) return false;
  for (size_t i = 0; i < outs.size(); ++i) {
    const Tensor& out = outs.begin()[i];
    const Tensor& result = stack[i].toTensor();
    if (at::native::resize_output_check(out, result.sizes())) resize_tensor(out, result.sizes(), result.strides());
    record_copy(call.name, out, result);
    call.returns(out);
  }
  return true;
}

[[maybe_unused]] const bool out_forms_are_registered = [] {
  for (const auto& [functional, out, in_place] : kOutForms) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchema(operator_name(functional)).value();
    register_native(out, std::bind_front(record_and_copy, op, false));
    if (in_place) register_native(in_place, std::bind_front(record_and_copy, op, true));
  }
  return true;
}();

}  // namespace
}  // namespace singa::aten
