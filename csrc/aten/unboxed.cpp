#include "aten/unboxed.h"

#include <map>

#include "aten/fallback/fallback.h"

namespace singa::aten {
namespace {

using c10::IValue;
using Borrow = c10::MaybeOwnedTraits<Tensor>;

// The C++ types of arguments, and how a schema spells them. "!" marks one that is written.
using In = const Tensor&;
using Number = const c10::Scalar&;
using OptionalNumber = const std::optional<c10::Scalar>&;
using OptionalDtype = std::optional<ScalarType>;

// clang-format off
template <class T> constexpr const char* kSpelling = nullptr;
template <> constexpr const char* kSpelling<In> = "Tensor";
template <> constexpr const char* kSpelling<Tensor&> = "Tensor!";
template <> constexpr const char* kSpelling<Number> = "Scalar";
template <> constexpr const char* kSpelling<OptionalNumber> = "Scalar?";
template <> constexpr const char* kSpelling<OptionalDtype> = "ScalarType?";
template <> constexpr const char* kSpelling<bool> = "bool";
template <> constexpr const char* kSpelling<int64_t> = "int";
template <> constexpr const char* kSpelling<IntArrayRef> = "int[]";
template <> constexpr const char* kSpelling<at::OptionalIntArrayRef> = "int[]?";
template <> constexpr const char* kSpelling<std::string_view> = "str";
// clang-format on

// A call's arguments as values that hold no reference to their tensors.
template <size_t count>
struct Borrowed {
  explicit Borrowed(const auto&... arguments) : values{value_of(arguments)...} {
    // The tensors come last, because a value that is destroyed by an exception must not be a borrowed one.
    IValue* value = values.data();
    (borrow(*value++, arguments), ...);
  }

  ~Borrowed() {
    for (IValue& value : values) {
      if (value.isTensor()) Borrow::destroyBorrow(value.toTensor());
    }
  }

  static IValue value_of(const auto& argument) { return argument; }
  static IValue value_of(const Tensor&) { return {}; }
  // A list is allocated, and Call::integers takes a lone integer for a list of one.
  static IValue value_of(IntArrayRef list) { return list.size() == 1 ? IValue(list[0]) : IValue(list); }
  static IValue value_of(at::OptionalIntArrayRef list) { return list ? value_of(*list) : IValue(); }

  static void borrow(IValue&, const auto&) {}
  static void borrow(IValue& value, const Tensor& tensor) { value = Borrow::createBorrow(tensor); }

  std::array<IValue, count> values;
};

// `Self` is Tensor& for an op in place, which returns it, and else In.
template <class Self, class... Rest>
struct Kernel {
  static constexpr bool kInPlace = std::is_same_v<Self, Tensor&>;

  std::conditional_t<kInPlace, Tensor&, Tensor> operator()(Self self, Rest... rest) const {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Borrowed<1 + sizeof...(Rest)> arguments(self, rest...);
    Call::Results results;
    Call call(native->name.c_str(), arguments.values, kInPlace ? nullptr : &results);
    if (!native->record(call)) [[unlikely]] {
      torch::jit::Stack stack;
      stack.reserve(call.size());
      torch::jit::push(stack, self, rest...);
      fall_back(op, &stack);
      results.push_back(std::move(stack[0]));
    }
    if constexpr (kInPlace) {
      return self;
    } else {
      return std::move(results[0]).toTensor();
    }
  }

  c10::OperatorHandle op;
  const NativeOp* native;
};

using MakeKernel = torch::CppFunction (*)(const c10::OperatorHandle& op, const NativeOp& native);

template <class... Arguments>
std::pair<const std::string, MakeKernel> signature() {
  return {((std::string(kSpelling<Arguments>) + ' ') + ...), [](const c10::OperatorHandle& op, const NativeOp& native) {
            return torch::CppFunction(Kernel<Arguments...>{op, &native});
          }};
}

// Each signature costs compile time and code, so these are only those of cheap ops that programs call often.
std::map<std::string, MakeKernel> common_signatures() {
  return {
      signature<In>(),                                                        // tanh
      signature<In, In>(),                                                    // mul, mm
      signature<In, In, In>(),                                                // where
      signature<In, Number>(),                                                // pow
      signature<In, In, Number>(),                                            // add
      signature<In, Number, Number>(),                                        // add.Scalar
      signature<In, In, In, Number, Number>(),                                // addmm
      signature<In, OptionalNumber, OptionalNumber>(),                        // clamp
      signature<In, std::string_view>(),                                      // gelu
      signature<In, int64_t, bool>(),                                         // _softmax
      signature<In, OptionalDtype>(),                                         // sum
      signature<In, IntArrayRef, bool>(),                                     // amax
      signature<In, at::OptionalIntArrayRef, bool, OptionalDtype>(),          // sum.dim_IntList
      signature<In, Number, at::OptionalIntArrayRef, bool, OptionalDtype>(),  // linalg_vector_norm
      signature<In, int64_t, In>(),                                           // index_select
      signature<In, int64_t, In, bool>(),                                     // gather
      signature<Tensor&>(),                                                   // relu_
      signature<Tensor&, In>(),                                               // mul_
      signature<Tensor&, Number>(),                                           // fill_
      signature<Tensor&, In, Number>(),                                       // add_
      signature<Tensor&, Number, Number>(),                                   // add_.Scalar
      signature<Tensor&, In, In, Number>(),                                   // addcmul_
  };
}

}  // namespace

std::optional<torch::CppFunction> unboxed_kernel(const c10::OperatorName& name, const NativeOp& native) {
  static const std::map<std::string, MakeKernel> kSignatures = common_signatures();
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
  if (!op) return {};
  const c10::FunctionSchema& schema = op->schema();
  if (schema.returns().size() != 1 || schema.returns()[0].type()->kind() != c10::TypeKind::TensorType) return {};
  std::string spelling;
  for (const c10::Argument& argument : schema.arguments())
    spelling += argument.real_type()->str() + (argument.alias_info() && argument.alias_info()->isWrite() ? "! " : " ");
  const auto found = kSignatures.find(spelling);
  if (found == kSignatures.end()) return {};
  return found->second(*op, native);
}

}  // namespace singa::aten
