// How an op gets a kernel of ours. A recorder takes only calls that it knows to be valid and
// returns false for the rest, before it has changed anything. Those go to the fallback, so the CPU
// kernel is what raises, and errors are eager's own.
#pragma once

#include <source_location>

#include "aten/broadcast.h"
#include "aten/expression.h"

namespace singa::aten {

// An op's arguments, which outlive the call. A recorder takes its tensors by reference; see TensorRefs for why.
class Call {
 public:
  using Results = c10::SmallVector<c10::IValue, 3>;

  // `results` is null if the caller knows them already, as it does for an op in place.
  Call(const char* name, c10::ArrayRef<c10::IValue> arguments, Results* results)
      : name(name), arguments_(arguments), results_(results) {}

  size_t size() const { return arguments_.size(); }
  const c10::IValue& operator[](size_t i) const { return arguments_[i]; }
  // Undefined for None.
  const Tensor& tensor(size_t i) const { return (*this)[i].isNone() ? kNoTensor : (*this)[i].toTensor(); }
  c10::Scalar scalar(size_t i) const { return (*this)[i].toScalar(); }
  int64_t integer(size_t i) const { return (*this)[i].toInt(); }
  double real(size_t i) const { return (*this)[i].toDouble(); }
  bool flag(size_t i) const { return (*this)[i].toBool(); }
  // Empty for None; one element for a lone integer.
  at::DimVector integers(size_t i) const {
    return (*this)[i].isNone()  ? at::DimVector()
           : (*this)[i].isInt() ? at::DimVector{integer(i)}
                                : (*this)[i].toDimVector();
  }

  // Returns true.
  template <class... Values>
  bool returns(Values&&... values) {
    if (results_) (results_->emplace_back(std::forward<Values>(values)), ...);
    return true;
  }

  const char* const name;

 private:
  const c10::ArrayRef<c10::IValue> arguments_;
  Results* const results_;
};

// Runs a recorder on the top `count` values of a boxed call's stack, and if it takes them, replaces them with its
// results.
bool record_boxed(const char* name, torch::jit::Stack& stack, size_t count, c10::function_ref<bool(Call&)> recorder);

using Recorder = std::function<bool(Call&)>;

// Which tensors a recorder takes. A call that has any other goes straight to the fallback.
enum class Accepts {
  Computable,   // on the device, and of a dtype that our kernels compute on
  HostScalars,  // those, and CPU tensors of no dimensions
  AnyDtype,     // on the device
};

// One overload's recorder.
struct NativeOp {
  // Returns false if the call has a tensor that the recorder does not accept, or the recorder itself does.
  bool record(Call& call) const;

  std::string name;
  Recorder recorder;
  Accepts accepts;
};

// The dispatcher's name for an overload such as "add.Tensor".
c10::OperatorName operator_name(const std::string& overload);

// The dispatcher keeps `where`, and the docs' table of ops is grouped by it.
void register_native(const std::string& overload, Recorder recorder, Accepts accepts = Accepts::Computable,
                     std::source_location where = std::source_location::current());

// Registers each of the space-separated overloads when the library is loaded.
struct Native {
  Native(std::string_view overloads, const Recorder& recorder, Accepts accepts = Accepts::Computable,
         std::source_location where = std::source_location::current());
};

// For a call at a size where PyTorch's CPU kernel is faster than our composition. Strict mode still takes ours, as does
// a GPU, from which the call's tensors may have to travel.
bool may_prefer_fallback();

// Whether eager converts the number to the dtype without raising or wrapping around.
bool fits(const c10::Scalar& value, ScalarType dtype);

// Float, and the 16-bit floats, which are computed as float.
inline bool is_float_like(ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

// Whether all have the first one's sizes and its floating-point dtype.
inline bool alike_floats(const Tensor& first, const auto&... rest) {
  return first.is_floating_point() && ((rest.sizes() == first.sizes() && rest.dtype() == first.dtype()) && ...);
}

inline ScalarType computed_as(ScalarType dtype) { return is_float_like(dtype) ? at::kFloat : dtype; }

// The dtype in which a program that computes on `dtype` holds positions below `count`. Floats are exact up to 2^24,
// and a vector holds twice as many of them as of int64.
inline ScalarType counter_for(ScalarType dtype, int64_t count) {
  return is_float_like(dtype) && count <= (1 << 24) ? at::kFloat : at::kLong;
}

}  // namespace singa::aten
