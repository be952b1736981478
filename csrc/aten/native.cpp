#include "aten/native.h"

#include <list>
#include <sstream>

#include "aten/fallback/fallback.h"
#include "aten/fallback/host_generator.h"
#include "aten/unboxed.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/engine.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(const NativeOp& native) : native_(native) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto record = [&](Call& call) { return native_.record(call); };
    if (!record_boxed(native_.name.c_str(), *stack, op.schema().arguments().size(), record)) fall_back(op, stack);
  }

 private:
  const NativeOp& native_;
};

bool is_accepted(const Tensor& tensor, Accepts accepts) {
  const bool placed =
      tensor.is_privateuseone() || (accepts == Accepts::HostScalars && tensor.is_cpu() && tensor.dim() == 0);
  return placed && (accepts == Accepts::AnyDtype || is_computable(tensor));
}

template <class T>
bool in_range(const c10::Scalar& value) {
  using Limits = std::numeric_limits<T>;
  if (!value.isFloatingPoint() && Limits::is_integer) {
    return value.type() != at::kUInt64 && value.toLong() >= Limits::lowest() && value.toLong() <= Limits::max();
  }
  const double real = value.toDouble();
  if (!std::isfinite(real)) return !Limits::is_integer;
  return real >= static_cast<double>(Limits::lowest()) &&
         (Limits::is_integer ? real < static_cast<double>(Limits::max()) : real <= static_cast<double>(Limits::max()));
}

}  // namespace

bool record_boxed(const char* name, torch::jit::Stack& stack, size_t count, c10::function_ref<bool(Call&)> recorder) {
  Call::Results results;
  Call call(name, torch::jit::last(stack, count), &results);
  if (!recorder(call)) return false;
  torch::jit::drop(stack, count);
  std::ranges::move(results, std::back_inserter(stack));
  return true;
}

bool NativeOp::record(Call& call) const {
  bool acceptable = true;
  const auto check = [&](const Tensor& tensor) { acceptable &= !tensor.defined() || is_accepted(tensor, accepts); };
  for (size_t i = 0; i < call.size(); ++i) {
    if (call[i].isTensor()) {
      check(call[i].toTensor());
    } else if (call[i].isGenerator()) {
      acceptable &= !is_accepted_host_generator(call[i]);
    } else if (call[i].isList()) {
      for_each_tensor(call[i], check);
    }
  }
  return acceptable && recorder(call);
}

c10::OperatorName operator_name(const std::string& overload) {
  const size_t dot = overload.find('.');
  return {"aten::" + overload.substr(0, dot), dot == std::string::npos ? "" : overload.substr(dot + 1)};
}

void register_native(const std::string& overload, Recorder recorder, Accepts accepts, std::source_location where) {
  static auto& libraries = never_destroyed<std::list<torch::Library>>();
  torch::Library& library = libraries.emplace_back(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                                   where.file_name(), where.line());
  static auto& natives = never_destroyed<std::list<NativeOp>>();
  const c10::OperatorName name = operator_name(overload);
  natives.push_back({name.name, std::move(recorder), accepts});
  const NativeOp& native = natives.back();
  std::optional<torch::CppFunction> kernel = unboxed_kernel(name, native);
  if (!kernel) kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(native));
  library.impl(overload.c_str(), std::move(*kernel));
}

Native::Native(std::string_view overloads, const Recorder& recorder, Accepts accepts, std::source_location where) {
  std::istringstream words{std::string(overloads)};
  for (std::string overload; words >> overload;) register_native(overload, recorder, accepts, where);
}

bool may_prefer_fallback() { return engine().uses_host_memory() && !buffer::settings().strict; }

bool fits(const c10::Scalar& value, ScalarType dtype) {
  if (value.isComplex()) return false;
  switch (dtype) {
    case at::kByte:
      return in_range<uint8_t>(value);
    case at::kChar:
      return in_range<int8_t>(value);
    case at::kShort:
      return in_range<int16_t>(value);
    case at::kInt:
      return in_range<int32_t>(value);
    case at::kLong:
      return in_range<int64_t>(value);
    case at::kHalf:
      return in_range<at::Half>(value);
    case at::kBFloat16:
      return in_range<at::BFloat16>(value);
    case at::kFloat:
      return in_range<float>(value);
    default:
      return true;
  }
}

}  // namespace singa::aten
