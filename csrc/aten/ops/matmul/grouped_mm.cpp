// The products of a mixture of experts. The groups' ends stay on the device, so nothing is read, if the engine
// has the primitive.
#include "aten/ops/matmul/multiply.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

// One product for each group, after a read of the ends.
void multiply_each_group(const char* name, const Tensor& product, const Tensor& a, const Tensor& b,
                         const Tensor& ends) {
  const Tensor known = ends.cpu().contiguous();
  const bool cuts_rows = b.dim() == 3;
  const int64_t length = a.size(cuts_rows ? 0 : 1);
  record_fill(name, product, 0);
  int64_t begin = 0;
  for (int64_t group = 0; group < known.numel(); ++group) {
    const int64_t end = std::min<int64_t>(known.const_data_ptr<int32_t>()[group], length);
    TORCH_CHECK(end >= begin, name, ": the groups' offsets must not be negative, and must not decrease");
    const int64_t count = end - begin;
    if (count > 0 && cuts_rows) {
      record_copy(name, sliced(product, 0, begin, count), multiply(name, sliced(a, 0, begin, count), b[group]));
    } else if (count > 0) {
      record_copy(name, product[group], multiply(name, sliced(a, 1, begin, count), sliced(b, 0, begin, count)));
    }
    begin = end;
  }
}

Tensor grouped_product(const char* name, const Tensor& a, const Tensor& b, const Tensor& ends) {
  at::DimVector sizes{a.size(0), b.size(-1)};
  if (b.dim() == 2) sizes.insert(sizes.begin(), ends.numel());
  const Tensor product = empty(sizes, at::kFloat);
  if (!engine().supports(Op::GroupedMatMul, DType::F32)) {
    multiply_each_group(name, product, a, b, ends);
    return product;
  }
  record(name, {Op::GroupedMatMul},
         {converted(name, a, at::kFloat), converted(name, b, at::kFloat), contiguous(name, ends, at::kLong)},
         {product});
  return product;
}

// The result's rows are padded to a multiple of 16 bytes, as PyTorch's are.
Tensor with_padded_rows(const char* name, const Tensor& product, ScalarType dtype) {
  const int64_t stride = round_up(product.size(-1), 16 / c10::elementSize(dtype));
  at::DimVector strides{stride, 1};
  if (product.dim() == 3) strides.insert(strides.begin(), stride * product.size(1));
  if (product.scalar_type() == dtype && product.strides() == IntArrayRef(strides)) return product;
  const Tensor out = empty_strided(product.sizes(), strides, dtype);
  record_copy(name, out, product);
  return out;
}

const Native grouped_mm("_grouped_mm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  const Tensor& offs = call.tensor(2);
  const Tensor& bias = call.tensor(3);
  const ScalarType dtype = call[4].toOptional<ScalarType>().value_or(self.scalar_type());
  const auto is_factor = [&](const Tensor& t) { return t.dim() >= 2 && t.dim() <= 3 && t.scalar_type() == dtype; };
  if (!is_float_like(dtype) || !is_factor(self) || !is_factor(mat2) || bias.defined() || self.size(-1) != mat2.size(-2))
    return false;
  if (self.dim() == 3 && mat2.dim() == 3) {
    return !offs.defined() && self.size(0) == mat2.size(0) &&
           call.returns(with_padded_rows(call.name, multiply(call.name, self, mat2), dtype));
  }
  const Tensor& stack = self.dim() == 3 ? self : mat2;
  if (!offs.defined() || offs.dim() != 1 || offs.scalar_type() != at::kInt || offs.numel() == 0 || self.numel() == 0 ||
      mat2.numel() == 0 || (stack.dim() == 3 && stack.size(0) != offs.numel()))
    return false;
  const Tensor product = self.dim() == 3 ? grouped_product(call.name, mat2.t(), self.mT(), offs).t()
                                         : grouped_product(call.name, self, mat2, offs);
  return call.returns(with_padded_rows(call.name, product, dtype));
});

}  // namespace
}  // namespace singa::aten
