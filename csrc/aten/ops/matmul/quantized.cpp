// Products with weights of 8 and 4 bits.
#include <ATen/Version.h>
#include <ATen/ops/stack.h>

#include "aten/ops/matmul/multiply.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

using Codes = Quantization::Codes;
using Zeros = Quantization::Zeros;

// Sums of bytes' products in floats, which hold them exactly. The scheduler leaves out the casts of the weight.
Tensor multiply_as_floats(const char* name, const Tensor& a, const Tensor& b) {
  constexpr int64_t kExactDepth = (1 << 24) / (128 * 128);
  const Tensor left = converted(name, a, at::kFloat);
  const Tensor out = empty({a.size(0), b.size(1)}, at::kInt);
  for (int64_t first = 0; first < a.size(1); first += kExactDepth) {
    const int64_t count = std::min(kExactDepth, a.size(1) - first);
    const Tensor part =
        multiply(name, sliced(left, 1, first, count), converted(name, sliced(b, 0, first, count), at::kFloat));
    Expression e(name, out.sizes(), at::kInt);
    e.store(out, first == 0 ? e.load(part) : e.load(out) + e.load(part));
    e.record();
  }
  return out;
}

const Native int_mm("_int_mm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  if (self.dim() != 2 || mat2.dim() != 2 || self.size(1) != mat2.size(0) || self.numel() == 0 || mat2.numel() == 0 ||
      self.scalar_type() != at::kChar || mat2.scalar_type() != at::kChar)
    return false;
  // Fewer rows wait for the weight's memory either way.
  constexpr int64_t kLeastRows = 5;
  const bool in_bytes = self.size(0) >= kLeastRows && self.size(1) % 4 == 0 && engine().supports(Op::MatMul, DType::I8);
  return call.returns(in_bytes ? multiply(call.name, self, mat2) : multiply_as_floats(call.name, self, mat2));
});

const Native int8_weight_mm("_weight_int8pack_mm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  const Tensor& scales = call.tensor(2);
  if (self.dim() != 2 || mat2.dim() != 2 || self.size(1) != mat2.size(1) || !is_float_like(self.scalar_type()) ||
      mat2.scalar_type() != at::kChar || scales.dtype() != self.dtype() || scales.sizes() != mat2.sizes().slice(0, 1) ||
      !self.is_contiguous() || !mat2.is_contiguous())
    return false;
  const Tensor product = multiply(call.name, self, converted(call.name, mat2, self.scalar_type()).t());
  const Tensor out = empty(product.sizes(), self.scalar_type());
  Expression e(call.name, out.sizes(), at::kFloat);
  e.store(out, e.load(product) * e.load(scales));
  e.record();
  return call.returns(out);
});

// A weight of 4-bit codes. The scales and zeros are [groups, N].
struct NibbleWeight {
  bool suits(const Tensor& a, int64_t group_size) const {
    const auto is_per_group = [&](const Tensor& t) {
      return t.dim() == 2 && t.size(0) == a.size(1) / group_size && t.size(1) == scales.size(1);
    };
    return a.dim() == 2 && is_float_like(a.scalar_type()) && group_size > 0 && group_size % 2 == 0 && a.size(1) > 0 &&
           a.size(1) % group_size == 0 && scales.dim() == 2 && is_per_group(scales) && is_per_group(zeros) &&
           scales.size(1) > 0 && is_float_like(scales.scalar_type()) &&
           (is_float_like(zeros.scalar_type()) || zeros.scalar_type() == at::kChar ||
            zeros.scalar_type() == at::kByte) &&
           codes.numel() * 2 == a.size(1) * scales.size(1);
  }

  // For an engine without the primitive.
  Tensor expanded(const char* name, ScalarType dtype) const {
    const Tensor lower = codes.bitwise_and(15);
    const Tensor upper = codes.sub(lower).div(16);
    const Tensor pairs = at::stack({lower.to(at::kFloat), upper}, rule.codes == Codes::Panels ? -2 : -1);
    const Tensor rows = rule.codes == Codes::Panels ? pairs.flatten(2).mT() : pairs;
    const Tensor grouped = rows.reshape({scales.size(1), scales.size(0), -1});
    const Tensor weight = empty(grouped.sizes(), dtype);
    Expression e(name, weight.sizes(), at::kFloat);
    const Term code = e.load(grouped);
    const Term scale = e.load(scales.t().unsqueeze(2));
    const Term zero = e.load(zeros.t().unsqueeze(2));
    e.store(weight, rule.zeros == Zeros::Before ? (code - zero) * scale : (code - 8) * scale + zero);
    e.record();
    return weight.flatten(1);
  }

  Tensor times(const char* name, const Tensor& a) const {
    if (a.numel() == 0) return empty({0, scales.size(1)}, a.scalar_type());
    if (!engine().supports(Op::QuantizedMatMul, DType::F32))
      return converted(name, multiply(name, a, expanded(name, a.scalar_type()).t()), a.scalar_type());
    const Tensor product = empty({a.size(0), scales.size(1)}, at::kFloat);
    record(name, {Op::QuantizedMatMul, rule}, {a, contiguous(name, codes, at::kByte), scales.t(), zeros.t()},
           {product});
    return converted(name, product, a.scalar_type());
  }

  Quantization rule;
  Tensor codes, scales, zeros;
};

// The CPU has no kernel for the ops that call this, so they cannot fall back.
Tensor checked_product(const char* name, const Tensor& a, const Tensor& words, int64_t group_size, const Tensor& scales,
                       const Tensor& zeros, Zeros kind) {
  TORCH_CHECK(words.scalar_type() == at::kInt || words.scalar_type() == at::kByte, name,
              ": expected a packed weight of int32 or uint8, and got ", words.dtype());
  const NibbleWeight weight{{Codes::Nibbles, kind}, words.flatten().view(at::kByte), scales, zeros};
  TORCH_CHECK(weight.suits(a, group_size), name, ": expected floats of [M, K], N * K codes, and scales and zeros of ",
              "[K / group size, N]. Got ", a.dtype(), " of ", a.sizes(), ", ", 2 * weight.codes.numel(),
              " codes, a group size of ", group_size, ", scales of ", scales.sizes(), " and zeros of ", zeros.sizes());
  return weight.times(name, a);
}

const Native int4_mm_with_zeros("_weight_int4pack_mm_with_scales_and_zeros", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  const int64_t group_size = call.integer(2);
  const Tensor& scales = call.tensor(3);
  const Tensor& zeros = call.tensor(4);
  return call.returns(checked_product(call.name, self, mat2, group_size, scales, zeros, Zeros::Before));
});

// Each device chooses how the packed weight lies. Ours has CUDA's sizes, and keeps the rows' order.
const Native convert_to_int4("_convert_weight_to_int4pack", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t tiles = call.integer(1);
  TORCH_CHECK(self.dim() == 2 && self.scalar_type() == at::kByte && (tiles == 2 || tiles == 4 || tiles == 8) &&
                  self.size(0) % 8 == 0 && self.size(1) % (8 * tiles) == 0,
              call.name, ": expected uint8 of [N, K / 2], with N a multiple of 8 and K one of 16 * innerKTiles, which ",
              "is 2, 4 or 8. Got ", self.dtype(), " of ", self.sizes(), " and ", tiles, " tiles");
  const Tensor swapped = self.mul(16).add(self.div(16).to(at::kByte)).contiguous();
  return call.returns(swapped.view(at::kInt).view({self.size(0) / 8, self.size(1) / (8 * tiles), 32, tiles / 2}));
});

bool are_pairs(const Tensor& scales_and_zeros) { return scales_and_zeros.dim() == 3 && scales_and_zeros.size(2) == 2; }

const Native int4_mm("_weight_int4pack_mm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  const int64_t group_size = call.integer(2);
  const Tensor& pairs = call.tensor(3);
  TORCH_CHECK(are_pairs(pairs), call.name, ": expected scales and zeros of [K / group size, N, 2], and got ",
              pairs.sizes());
  return call.returns(
      checked_product(call.name, self, mat2, group_size, pairs.select(2, 0), pairs.select(2, 1), Zeros::After));
});

// PyTorch packs the weight in panels whose width follows its own instruction set.
const Native int4_mm_for_cpu("_weight_int4pack_mm_for_cpu", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mat2 = call.tensor(1);
  const int64_t group_size = call.integer(2);
  const Tensor& pairs = call.tensor(3);
  static const std::string capability = at::get_cpu_capability();
  const int64_t panel = capability == "AVX512" ? 64 : capability == "AVX2" ? 32 : 0;
  if (panel == 0 || !are_pairs(pairs) || pairs.dtype() != self.dtype() || mat2.scalar_type() != at::kByte ||
      mat2.dim() != 2 || mat2.numel() == 0 || !mat2.is_contiguous() || mat2.size(0) % panel != 0 ||
      mat2.size(0) != pairs.size(1) || group_size % 32 != 0)
    return false;
  const NibbleWeight weight{{Codes::Panels, Zeros::After},
                            mat2.view({mat2.size(0) / panel, -1, panel / 2}),
                            pairs.select(2, 0),
                            pairs.select(2, 1)};
  return weight.suits(self, group_size) && call.returns(weight.times(call.name, self));
});

}  // namespace
}  // namespace singa::aten
