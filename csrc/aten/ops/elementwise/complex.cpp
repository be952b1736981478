// Elementwise work, sums and products of complex tensors, as real programs over their two parts.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/conj_physical.h>

#include "aten/fallback/decomposition.h"
#include "aten/ops/matmul/multiply.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

using F = Formula;

struct Complex {
  Term real, imag;
};

Complex operator*(Complex a, Complex b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

// Smith's method, which does not overflow on the way. A divisor of zero gives infinities or NaN, part by part.
Complex operator/(Complex a, Complex b) {
  const Term is_flat = apply(F::Ge, apply(F::Abs, b.real), apply(F::Abs, b.imag));
  const auto pick = [&](Term flat, Term steep) { return apply(F::Where, is_flat, flat, steep); };
  const Term large = pick(b.real, b.imag), small = pick(b.imag, b.real);
  const Term ratio = small / large, is_zero = apply(F::Not, apply(F::Or, large, small));
  const Term divisor = apply(F::Where, is_zero, 0, large + small * ratio);
  return {apply(F::Where, is_zero, a.real, pick(a.real + a.imag * ratio, a.real * ratio + a.imag)) / divisor,
          apply(F::Where, is_zero, a.imag, pick(a.imag - a.real * ratio, a.imag * ratio - a.real)) / divisor};
}

bool is_complex_dtype(ScalarType dtype) { return dtype == at::kComplexFloat || dtype == at::kComplexDouble; }

bool is_plain_complex(const Tensor& tensor) {
  return is_complex_dtype(tensor.scalar_type()) && tensor.is_privateuseone() && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_neg() && !tensor._is_zerotensor();
}

// The real part, or the imaginary one as it is stored, before any conjugation.
Tensor stored_part(const Tensor& tensor, int64_t which) {
  Layout layout(tensor);
  layout.dtype = c10::toRealValueType(layout.dtype);
  for (int64_t& stride : layout.strides) stride *= 2;
  layout.offset = 2 * layout.offset + which;
  layout.conjugate = false;
  return tensor_on(tensor.storage(), layout);
}

// Both parts, along a new last dimension.
Tensor stored_parts(const Tensor& tensor) {
  Layout layout(stored_part(tensor, 0));
  layout.sizes.push_back(2);
  layout.strides.push_back(1);
  return tensor_on(tensor.storage(), layout);
}

bool is_host_number(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0 && tensor.layout() == at::kStrided;
}

Complex complex_constant(Expression& e, const c10::Scalar& number) {
  return {e.constant(number.toComplexDouble().real()), e.constant(number.toComplexDouble().imag())};
}

Complex load_complex(Expression& e, const Tensor& tensor) {
  if (is_host_number(tensor)) return complex_constant(e, tensor.item());
  if (!tensor.is_complex()) return {e.load(tensor), e.constant(0)};
  const Term imag = e.load(stored_part(tensor, 1));
  return {e.load(stored_part(tensor, 0)), tensor.is_conj() ? apply(F::Neg, imag) : imag};
}

void store_complex(Expression& e, const Tensor& out, Complex value) {
  if (!out.is_complex()) return e.store(out, value.real);
  e.store(stored_part(out, 0), value.real);
  e.store(stored_part(out, 1), out.is_conj() ? apply(F::Neg, value.imag) : value.imag);
}

enum class Gives { Complex, Real, Bool };

// An op whose first `count` arguments are its operands, which are promoted and broadcast.
struct ComplexRow {
  const char* overloads;
  size_t count;
  Gives gives;
  Complex (*compute)(const Call& call, Complex a, Complex b);
  bool is_contiguous = false;  // the result, whatever the operand's strides
};

template <int sign>
Complex complex_sum(const Call& call, Complex a, Complex b) {
  const c10::Scalar alpha = call.scalar(2);
  if (!alpha.equal(1)) b = b * complex_constant(*a.real.expression, alpha);
  return sign > 0 ? Complex{a.real + b.real, a.imag + b.imag} : Complex{a.real - b.real, a.imag - b.imag};
}

Complex from_polar(Term length, Term angle) { return {length * apply(F::Cos, angle), length * apply(F::Sin, angle)}; }

Complex only_real(Term value) { return {value, value}; }

Complex complex_exp(const Call&, Complex a, Complex) {
  const Complex result = from_polar(apply(F::Exp, a.real), a.imag);
  return {result.real, apply(F::Where, a.imag, result.imag, a.imag)};
}

Complex complex_sgn(const Call&, Complex a, Complex) {
  const Term length = apply(F::Hypot, a.real, a.imag);
  return {apply(F::Where, length, a.real / length, 0), apply(F::Where, length, a.imag / length, 0)};
}

Term are_equal(Complex a, Complex b) {
  return apply(F::And, apply(F::Eq, a.real, b.real), apply(F::Eq, a.imag, b.imag));
}

const ComplexRow kComplexRows[] = {
    {"add.Tensor add_.Tensor add.Scalar add_.Scalar add.out", 2, Gives::Complex, complex_sum<1>},
    {"sub.Tensor sub_.Tensor sub.Scalar sub_.Scalar sub.out", 2, Gives::Complex, complex_sum<-1>},
    {"mul.Tensor mul_.Tensor mul.Scalar mul_.Scalar mul.out", 2, Gives::Complex,
     [](const Call&, Complex a, Complex b) { return a * b; }},
    {"div.Tensor div_.Tensor div.Scalar div_.Scalar div.out", 2, Gives::Complex,
     [](const Call&, Complex a, Complex b) { return a / b; }},
    {"eq.Tensor eq.Scalar", 2, Gives::Bool,
     [](const Call&, Complex a, Complex b) { return only_real(are_equal(a, b)); }},
    {"ne.Tensor ne.Scalar", 2, Gives::Bool,
     [](const Call&, Complex a, Complex b) { return only_real(1 - are_equal(a, b)); }},
    {"neg neg_ neg.out", 1, Gives::Complex,
     [](const Call&, Complex a, Complex) { return Complex{apply(F::Neg, a.real), apply(F::Neg, a.imag)}; }},
    {"reciprocal reciprocal_ reciprocal.out", 1, Gives::Complex,
     [](const Call&, Complex a, Complex) { return complex_constant(*a.real.expression, 1) / a; }},
    {"exp exp_ exp.out", 1, Gives::Complex, complex_exp},
    {"sgn sgn_ sgn.out", 1, Gives::Complex, complex_sgn},
    {"abs abs.out", 1, Gives::Real,
     [](const Call&, Complex a, Complex) { return only_real(apply(F::Hypot, a.real, a.imag)); }},
    {"angle angle.out", 1, Gives::Real,
     [](const Call&, Complex a, Complex) { return only_real(apply(F::Atan2, a.imag, a.real)); }, true},
};

// The two parts are loaded and stored apart, which is several times slower than the CPU's shuffles. On tensors larger
// than this, that outweighs what fusion saves in a product.
constexpr int64_t kMostSplitElements = 1 << 16;

// Sums and negation treat both parts alike, and so are real ops on the memory as it lies. Returns
// whether the call was one of those.
bool record_partwise(const Call& call, const Tensor& out) {
  const std::string_view op = std::string_view(call.name).substr(std::strlen("aten::"), 3);
  const auto is_like_out = [&](const c10::IValue& value) {
    return value.isTensor() && is_plain_complex(value.toTensor()) && value.toTensor().dtype() == out.dtype() &&
           !value.toTensor().is_conj();
  };
  if (!is_like_out(call[0]) || out.is_conj()) return false;
  const bool is_sum = (op == "add" || op == "sub") && is_like_out(call[1]) && call.scalar(2).equal(1);
  if (!is_sum && op != "neg") return false;
  const Tensor parts = stored_parts(out);
  Expression e(call.name, parts.sizes(), parts.scalar_type());
  const Term a = e.load(stored_parts(call.tensor(0)));
  e.store(parts,
          is_sum ? apply(op == "add" ? F::Add : F::Sub, a, e.load(stored_parts(call.tensor(1)))) : apply(F::Neg, a));
  e.record();
  return true;
}

bool record_complex_row(const ComplexRow& row, Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::IValue& last = call[call.size() - 1];
  const bool has_out = call.size() > row.count && last.isTensor();
  const Tensor& given = has_out ? last.toTensor() : std::string_view(call.name).ends_with('_') ? self : kNoTensor;
  const bool is_sum = call.size() - has_out > 2;
  at::native::ResultTypeState state;
  TensorRefs operands;
  for (size_t i = 0; i < row.count; ++i) {
    if (!call[i].isTensor()) {
      if (call[i].isBool()) return false;
      state = at::native::update_result_type_state(call.scalar(i), state);
      operands.push_back(kNoTensor);
      continue;
    }
    const Tensor& operand = call.tensor(i);
    if (!is_plain_complex(operand) && !is_plain(operand) && !is_host_number(operand)) return false;
    if (is_sum && operand.scalar_type() == at::kBool) return false;
    state = at::native::update_result_type_state(operand, state);
    operands.push_back(operand.is_cpu() ? kNoTensor : operand);
  }
  const ScalarType dtype = at::native::result_type(state);
  if (!is_complex_dtype(dtype) || (is_sum && call[2].isBool()) ||
      std::ranges::none_of(operands, [](const Tensor& operand) { return operand.defined(); }))
    return false;
  const ScalarType real = c10::toRealValueType(dtype);
  const ScalarType result = row.gives == Gives::Complex ? dtype : row.gives == Gives::Real ? real : at::kBool;
  if (given.defined() && (given.scalar_type() != result || !(is_plain_complex(given) || is_plain(given)))) return false;
  const bool is_large =
      std::ranges::any_of(operands, [](const Tensor& t) { return t.defined() && t.numel() > kMostSplitElements; });
  if (is_large && std::string_view(call.name).starts_with("aten::mul") && may_prefer_fallback()) return false;
  if (given.defined()) prepare_output(operands, given);
  const Tensor out = given.defined()     ? given
                     : row.is_contiguous ? empty(self.sizes(), result)
                                         : empty_beside(operands, result);
  if (record_partwise(call, out)) return call.returns(out);
  Expression e(call.name, out.sizes(), real);
  const auto operand = [&](size_t i) {
    return call[i].isTensor() ? load_complex(e, call.tensor(i)) : complex_constant(e, call.scalar(i));
  };
  const Complex a = operand(0);
  store_complex(e, out, row.compute(call, a, row.count > 1 ? operand(1) : a));
  e.record();
  return call.returns(out);
}

[[maybe_unused]] const bool complex_rows_are_registered = [] {
  for (const ComplexRow& row : kComplexRows)
    Decomposition(row.overloads, [&row](Call& call) { return record_complex_row(row, call); });
  return true;
}();

// This also resolves conjugate views. A copy of complex numbers to real ones is left to the fallback, which warns.
const Decomposition complex_copy("copy_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& src = call.tensor(1);
  if (!is_plain_complex(self) || !(is_plain_complex(src) || is_plain(src))) return false;
  Expression e(call.name, self.sizes(), c10::toRealValueType(self.scalar_type()));
  store_complex(e, self, load_complex(e, src));
  e.record();
  return call.returns(self);
});

// The imaginary part of a conjugate view is a negative view.
const Decomposition negative_copy("copy_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& src = call.tensor(1);
  if (!is_plain(self) || !src.is_neg() || !src.is_privateuseone() || !src.is_floating_point() ||
      src.dtype() != self.dtype())
    return false;
  Expression e(call.name, self.sizes(), self.scalar_type());
  e.store(self, apply(F::Neg, e.load(src)));
  e.record();
  return call.returns(self);
});

const Decomposition complex_fill("fill_.Scalar zero_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::complex<double> value = call.size() > 1 ? call.scalar(1).toComplexDouble() : 0;
  const ScalarType real = c10::toRealValueType(self.scalar_type());
  if (!is_plain_complex(self) || self.is_conj() || !fits(value.real(), real) || !fits(value.imag(), real)) return false;
  if (value.real() == value.imag()) {
    stored_parts(self).fill_(value.real());
  } else {
    stored_part(self, 0).fill_(value.real());
    stored_part(self, 1).fill_(value.imag());
  }
  return call.returns(self);
});

const Decomposition complex_square("pow.Tensor_Scalar", [](Call& call) {
  const Tensor& self = call.tensor(0);
  return is_plain_complex(self) && call.scalar(1).equal(2) && call.returns(self.mul(self));
});

const Decomposition conj_physical("conj_physical.out", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& out = call.tensor(1);
  if (!is_plain_complex(self) || !is_plain_complex(out) || out.dtype() != self.dtype()) return false;
  prepare_output({self}, out);
  Expression e(call.name, out.sizes(), c10::toRealValueType(self.scalar_type()));
  const Complex value = load_complex(e, self);
  store_complex(e, out, {value.real, apply(F::Neg, value.imag)});
  e.record();
  return call.returns(out);
});

// PyTorch's own kernel for any device calls one that only its own devices have.
const Native conj_physical_in_place(
    "conj_physical_",
    [](Call& call) {
      Tensor self = call.tensor(0);
      return call.returns(self.is_complex() ? at::conj_physical_out(self, self) : self);
    },
    Accepts::AnyDtype);

template <bool is_polar>
bool make_complex(Call& call) {
  const Tensor& first = call.tensor(0);
  const Tensor& second = call.tensor(1);
  const Tensor& out = call.tensor(2);
  if (!is_plain(first) || !is_plain(second) || !is_plain_complex(out) || second.dtype() != first.dtype() ||
      c10::toRealValueType(out.scalar_type()) != first.scalar_type())
    return false;
  prepare_output({first, second}, out);
  Expression e(call.name, out.sizes(), first.scalar_type());
  const Term a = e.load(first), b = e.load(second);
  store_complex(e, out, is_polar ? from_polar(a, b) : Complex{a, b});
  e.record();
  return call.returns(out);
}

const Decomposition complex_of_parts("complex.out", make_complex<false>);
const Decomposition polar("polar.out", make_complex<true>);

// The complex tensor on a new contiguous tensor whose last dimension has the two parts.
Tensor from_parts(const Tensor& parts) {
  Layout layout(parts);
  layout.dtype = c10::toComplexType(layout.dtype);
  layout.sizes.pop_back();
  layout.strides.pop_back();
  for (int64_t& stride : layout.strides) stride /= 2;
  return tensor_on(parts.storage(), layout);
}

template <bool averages>
bool complex_sum_of(Call& call) {
  const Tensor& self = call.tensor(0);
  at::DimVector dims = call.size() > 2 ? call.integers(1) : at::DimVector();
  const bool keepdim = call.size() > 2 && call.flag(2);
  const ScalarType dtype = call[call.size() - 1].toOptional<ScalarType>().value_or(self.scalar_type());
  if (!is_plain_complex(self) || self.is_conj() || dtype != self.scalar_type() || self.dim() == 0 || self.numel() == 0)
    return false;
  for (int64_t& dim : dims) dim = c10::maybe_wrap_dim(dim, self.dim());
  for (int64_t d = 0, count = dims.empty() ? self.dim() : 0; d < count; ++d) dims.push_back(d);
  const Tensor parts = stored_parts(self);
  return call.returns(
      from_parts(averages ? parts.mean(IntArrayRef(dims), keepdim) : parts.sum(IntArrayRef(dims), keepdim)));
}

const Decomposition complex_total("sum sum.dim_IntList", complex_sum_of<false>);
const Decomposition complex_mean("mean mean.dim", complex_sum_of<true>);

// One real product: the left factor's rows hold both parts, and each element of the right one becomes a 2 x 2 matrix.
template <int64_t rank>
bool complex_product(Call& call) {
  const Tensor& a = call.tensor(0);
  const Tensor& b = call.tensor(1);
  const ScalarType real = c10::toRealValueType(a.scalar_type());
  if (!is_plain_complex(a) || !is_plain_complex(b) || a.dtype() != b.dtype() || a.dim() != rank || b.dim() != rank ||
      a.size(-1) != b.size(-2) || (rank == 3 && a.size(0) != b.size(0)) || a.numel() == 0 || b.numel() == 0 ||
      !engine().supports(Op::MatMul, *dtype_of(real)))
    return false;
  at::DimVector sizes(b.sizes());
  sizes.insert(sizes.end() - 1, 2);
  const Tensor right = empty(sizes, b.scalar_type());
  Expression e(call.name, b.sizes(), real);
  const Complex value = load_complex(e, b);
  store_complex(e, right.select(-2, 0), value);
  store_complex(e, right.select(-2, 1), {apply(F::Neg, value.imag), value.real});
  e.record();
  const Tensor left = contiguous(call.name, stored_parts(a.resolve_conj()), real).flatten(-2);
  const Tensor product = multiply(call.name, left, stored_parts(right).flatten(-2).flatten(-3, -2));
  return call.returns(from_parts(product.unflatten(-1, {-1, 2})));
}

const Decomposition complex_mm("mm", complex_product<2>);
const Decomposition complex_bmm("bmm", complex_product<3>);

}  // namespace
}  // namespace singa::aten
