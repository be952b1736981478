// Allocates singa tensors, and converts between PyTorch's tensors and the graph's operands.
#pragma once

#include <ranges>

#include "aten/storage.h"
#include "graph/runtime/node.h"

namespace singa::aten {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;

inline const Tensor kNoTensor;

// References to tensors, such as `{a, b}`, for a function's parameter. Copying a Tensor that only Python holds is slow,
// because PyTorch then takes the GIL to keep the Python object alive, and again to let it go.
class TensorRefs {
 public:
  struct Ref {
    Ref(const Tensor& tensor) : tensor(&tensor) {}
    operator const Tensor&() const { return *tensor; }

    const Tensor* tensor;
  };

  TensorRefs() = default;
  TensorRefs(std::initializer_list<Ref> tensors) : refs_(tensors) {}
  TensorRefs(const std::ranges::range auto& tensors) : refs_(tensors.begin(), tensors.end()) {}

  void push_back(const Tensor& tensor) { refs_.push_back(tensor); }
  size_t size() const { return refs_.size(); }
  const Ref* begin() const { return refs_.begin(); }
  const Ref* end() const { return refs_.end(); }

 private:
  c10::SmallVector<Ref, 8> refs_;
};

// Empty for the types that our kernels do not compute on.
constexpr std::optional<DType> dtype_of(ScalarType type) {
  constexpr std::pair<ScalarType, DType> kTypes[] = {
      {at::kFloat, DType::F32}, {at::kLong, DType::I64}, {at::kBool, DType::Bool},     {at::kDouble, DType::F64},
      {at::kHalf, DType::F16},  {at::kInt, DType::I32},  {at::kBFloat16, DType::BF16}, {at::kByte, DType::U8},
      {at::kChar, DType::I8},   {at::kShort, DType::I16}};
#pragma GCC unroll 10
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  return {};
}

// Whether our kernels compute on the tensor's dtype, and its memory holds its values as they are.
inline bool is_computable(const Tensor& tensor) {
  return dtype_of(tensor.scalar_type()) && !tensor.is_neg() && !tensor._is_zerotensor();
}

// How a tensor lies in its storage.
struct Layout {
  explicit Layout(const Tensor& tensor);

  int64_t numel() const { return c10::multiply_integers(sizes); }
  bool operator==(const Layout&) const = default;

  ScalarType dtype;
  at::DimVector sizes, strides;
  int64_t offset;
  bool conjugate, negative;
};

// The tensor's block, and its layout there. Raises if it reaches past its storage.
std::pair<BlockRef, Layout> resolve(const Tensor& tensor, bool writing);
View view_of(const Layout& layout);

// Returns the storage's block, and moves a view of the storage to its place there. Raises as `resolve` does.
BlockRef resolve(const c10::Storage& storage, View& view, bool writing);

// The tensor must have elements.
Operand read_operand(const Tensor& tensor);
Operand write_operand(const Tensor& tensor);

Tensor empty(IntArrayRef sizes, ScalarType dtype, at::MemoryFormat format = at::MemoryFormat::Contiguous);
Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, ScalarType dtype);
Tensor empty_as(const Layout& layout);
// The result's dimensions have the same order in memory as the tensor's.
Tensor empty_like(const Tensor& tensor, ScalarType dtype);
// Sets the sizes and strides, and grows the storage if they need it.
void resize_tensor(const Tensor& tensor, IntArrayRef sizes, at::OptionalIntArrayRef strides);

// A CPU storage over memory that it does not own. Growing it moves it elsewhere.
c10::Storage host_storage(void* data, int64_t bytes);
Tensor tensor_on(const c10::Storage& storage, const Layout& layout);
// A tensor on the base's storage. The two share a version counter, so autograd sees a write to either.
Tensor alias_of(const Tensor& base, const Layout& layout);

// These views cost no dispatch, and autograd does not know of them, so they are only for operands of nodes.
Tensor reshaped(const Tensor& tensor, IntArrayRef sizes);  // as Tensor::view
Tensor restrided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides);
Tensor sliced(const Tensor& tensor, int64_t dim, int64_t start, int64_t length);

// While it lives, ATen calls go straight to their backend's kernel, whatever the calling thread
// has set up: no autograd, autocast, functorch or Python modes. In a forked child they run on one thread, because ATen
// would wait for ever for the threads of its parent's OpenMP team.
class PlainDispatch {
 public:
  PlainDispatch();
  ~PlainDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutoGradMode no_grad_{false};
  int torch_function_;
  int threads_ = 0;  // the number to restore, or zero if it was not changed
};

}  // namespace singa::aten
