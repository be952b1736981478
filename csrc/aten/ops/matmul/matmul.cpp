// Matrix products. The 16-bit floats are multiplied and summed as float, and rounded once.
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>

#include "aten/native.h"
#include "aten/ops/matmul/multiply.h"
#include "aten/ops/matmul/precision.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/recycling.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

bool takes_factors(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.is_floating_point() && engine().supports(Op::MatMul, *dtype_of(a.scalar_type()));
}

bool multipliable(const Tensor& a, const Tensor& b, int64_t rank) {
  return a.dim() == rank && b.dim() == rank && takes_factors(a, b) && a.size(-1) == b.size(-2) &&
         (rank == 2 || a.size(0) == b.size(0));
}

// They are shared, so that a product allocates none.
const Attributes& current_options() {
  static const auto& options =
      never_destroyed<std::array<Attributes, 2>>(std::array<Attributes, 2>{MatMulOptions{false}, MatMulOptions{true}});
  return options[allows_tf32(at::Float32Op::MATMUL)];
}

// A vector is seen as one column.
Operand as_matrix(Operand operand) {
  if (operand.view.rank() == 1) {
    operand.view.sizes.push_back(1);
    operand.view.strides.push_back(1);
  }
  return operand;
}

// Unpacks the arguments of every overload, which are ([addend,] a, b, [out_dtype,] [beta, alpha,] [out]).
struct Operands {
  Operands(const Call& call, bool adds) {
    size_t next = 0;
    if (adds) addend = call.tensor(next++);
    a = call.tensor(next++);
    b = call.tensor(next++);
    if (call[call.size() - 1].isTensor() && call.size() > next) out = call.tensor(call.size() - 1);
    const size_t options = call.size() - next - out.defined();
    has_dtype = options == (adds ? 3 : 1);
    dtype = has_dtype ? call[next++].toScalarType() : a.scalar_type();
    if (!adds) return;
    beta = call.scalar(next++);
    alpha = call.scalar(next++);
  }

  Tensor addend, a, b, out;
  c10::Scalar beta = 0, alpha = 1;
  bool has_dtype;
  ScalarType dtype;
};

// Undefined if our kernels do not take the call.
Tensor record_product(const char* name, const Operands& operands, int64_t rank) {
  const auto& [addend, a, b, out, given_beta, given_alpha, has_dtype, dtype] = operands;
  if (!multipliable(a, b, rank)) return {};
  if (!addend.defined()) return converted(name, multiply(name, a, b), dtype);
  const ScalarType computed = computed_as(a.scalar_type());
  if ((addend.dtype() != a.dtype() && addend.scalar_type() != dtype) || !fits(given_beta, computed) ||
      !fits(given_alpha, computed))
    return {};
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  const double beta = given_beta.toDouble();
  const double alpha = given_alpha.toDouble();
  if (!at::is_expandable_to(addend.sizes(), sizes) || alpha == 0) return {};
  if (beta == 1 && alpha == 1 && addend.dim() == 1 && addend.size(0) == sizes.back())
    return converted(name, multiply(name, a, b, addend), dtype);
  const Tensor sum = empty(sizes, dtype);
  Expression e(name, sizes, computed);
  const Term scaled = e.load(multiply(name, a, b)) * alpha;
  // With a beta of zero, PyTorch ignores the addend, even where it is NaN.
  e.store(sum, beta == 0 ? scaled : apply(Formula::AddScaled, scaled, e.load(addend), beta));
  e.record();
  return sum;
}

// The CPU has no kernels with out_dtype to fall back on, so they are checked here.
void check_out_dtype(const char* name, const Operands& operands) {
  const auto& [addend, a, b, out, beta, alpha, has_dtype, dtype] = operands;
  TORCH_CHECK(a.dtype() == b.dtype(), name, ": the factors must have the same dtype, and got ", a.dtype(), " and ",
              b.dtype());
  TORCH_CHECK(dtype == a.scalar_type() || dtype == computed_as(a.scalar_type()), name,
              ": out_dtype must be the factors' dtype, or float32 for 16-bit floats, and got ", dtype, " for ",
              a.dtype());
  TORCH_CHECK(!addend.defined() || addend.dtype() == a.dtype() || addend.scalar_type() == dtype, name,
              ": the addend must have the factors' dtype or out_dtype, and got ", addend.dtype());
  TORCH_CHECK(!out.defined() || out.scalar_type() == dtype, name, ": out must have out_dtype, and got ", out.dtype());
}

// Converts the operands to out_dtype and calls the overload without it, which raises for wrong shapes.
Tensor product_of_converted(const Operands& operands, int64_t rank) {
  const Tensor a = operands.a.to(operands.dtype);
  const Tensor b = operands.b.to(operands.dtype);
  if (!operands.addend.defined()) return rank == 2 ? a.mm(b) : a.bmm(b);
  const Tensor addend = operands.addend.to(operands.dtype);
  return rank == 2 ? addend.addmm(a, b, operands.beta, operands.alpha)
                   : addend.baddbmm(a, b, operands.beta, operands.alpha);
}

// Whether PyTorch's kernel is so much faster on this processor that it repays being a fallback.
bool is_left_to_vendor(const Operands& operands) {
  constexpr int64_t kLeastRows = 32, kLeastMultiplyAdds = 1 << 27;
  const Tensor &a = operands.a, &b = operands.b;
  return engine().is_outrun_in(*dtype_of(a.scalar_type())) && !operands.has_dtype && !buffer::settings().strict &&
         a.dim() >= 2 && b.dim() >= 2 && a.size(-2) >= kLeastRows && a.numel() * b.size(-1) >= kLeastMultiplyAdds;
}

template <int64_t rank, bool adds>
bool matrix_product(Call& call) {
  const Operands operands(call, adds);
  const Tensor& out = operands.out;
  if (operands.has_dtype) check_out_dtype(call.name, operands);
  if (out.defined() && out.scalar_type() != operands.dtype) return false;
  if (is_left_to_vendor(operands)) return false;
  Tensor result = record_product(call.name, operands, rank);
  if (!result.defined() && operands.has_dtype) result = product_of_converted(operands, rank);
  if (!result.defined()) return false;
  if (!out.defined()) return call.returns(std::move(result));
  at::native::resize_output(out, result.sizes());
  return call.returns(out.copy_(result));
}

const Native mm("mm mm.out mm.dtype mm.dtype_out", matrix_product<2, false>);
const Native bmm("bmm bmm.dtype bmm.dtype_out", matrix_product<3, false>);
const Native addmm("addmm addmm.dtype addmm.dtype_out", matrix_product<2, true>);
const Native baddbmm("baddbmm baddbmm.dtype baddbmm.dtype_out", matrix_product<3, true>);

const Native mv("mv", [](Call& call) {
  const Tensor self = call.tensor(0);
  const Tensor vec = call.tensor(1);
  if (self.dim() != 2 || vec.dim() != 1 || !takes_factors(self, vec) || self.size(1) != vec.size(0)) return false;
  return call.returns(converted(call.name, multiply(call.name, self, vec), self.scalar_type()));
});

const Native dot("dot", [](Call& call) {
  const Tensor self = call.tensor(0);
  const Tensor tensor = call.tensor(1);
  if (self.dim() != 1 || self.sizes() != tensor.sizes() || self.dtype() != tensor.dtype() ||
      self.scalar_type() == at::kBool)
    return false;
  const Tensor out = empty({}, self.scalar_type());
  Expression e(call.name, self.sizes(), self.scalar_type());
  e.reduce(out, ReduceOp::Sum, e.load(self) * e.load(tensor));
  e.record();
  return call.returns(out);
});

}  // namespace

Tensor multiply(const char* name, const Tensor& a, const Tensor& b, const Tensor& bias) {
  at::DimVector sizes(a.sizes().begin(), a.sizes().end() - 1);
  if (b.dim() > 1) sizes.push_back(b.size(-1));
  Tensor out = empty(sizes, a.scalar_type() == at::kChar ? at::kInt : computed_as(a.scalar_type()));
  if (a.numel() == 0 || b.numel() == 0) {
    bias.defined() ? record_copy(name, out, bias) : record_fill(name, out, 0);
    return out;
  }
  const Tensor dense_bias = contiguous(name, bias, out.scalar_type());
  Node node = blank_node(name);
  node.operation.op = Op::MatMul;
  node.operation.attributes = current_options();
  node.outputs.push_back(as_matrix(write_operand(out)));
  node.inputs.reserve(2 + bias.defined());
  node.inputs.push_back(read_operand(a));
  node.inputs.push_back(as_matrix(read_operand(b)));
  if (bias.defined()) node.inputs.push_back(read_operand(dense_bias));
  buffer::record(std::move(node));
  return out;
}

}  // namespace singa::aten
