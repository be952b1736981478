// sum, mean, cumsum, min and max with their positions, any and all, var and std, and vector norms.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cfloat>

#include "aten/native.h"
#include "aten/ops/reduction/moments.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

using F = Formula;

// The shape of a reduction. No dimensions means all of them.
struct Reduction {
  Reduction(const Tensor& self, IntArrayRef dims, bool keepdim) {
    const auto reduced = at::dim_list_to_bitset(dims, self.dim());
    for (int64_t d = 0; d < self.dim(); ++d) {
      const bool reduces = dims.empty() || reduced[d];
      kept.push_back(reduces ? 1 : self.size(d));
      if (reduces) count *= self.size(d);
      if (!reduces || keepdim) sizes.push_back(kept.back());
    }
  }

  Tensor result(ScalarType dtype) const { return empty(sizes, dtype); }
  // The result, shaped to broadcast against the input.
  Tensor aligned(const Tensor& result) const {
    return sizes.size() == kept.size() || sizes.empty() ? result : reshaped(result, kept);
  }

  at::DimVector sizes;  // of the result
  at::DimVector kept;   // the result's sizes with keepdim
  int64_t count = 1;    // of the elements that go into each of the result's
};

// Reduces before(x), with x rounded to `dtype`.
template <class Before = std::identity>
Tensor reduce(const char* name, const Tensor& self, const Reduction& shape, ReduceOp reduce_op, ScalarType dtype,
              ScalarType result_dtype, Before before = {}) {
  const Tensor result = shape.result(result_dtype);
  Expression e(name, self.sizes(), dtype);
  e.reduce(shape.aligned(result), reduce_op, before(e.load(self, dtype)));
  e.record();
  return result;
}

template <class After>
Tensor finish(const char* name, const Tensor& totals, ScalarType dtype, After after) {
  const Tensor result = empty(totals.sizes(), dtype);
  Expression e(name, totals.sizes(), totals.scalar_type());
  e.store(result, after(e.load(totals)));
  e.record();
  return result;
}

// The arguments of sum and mean, which are (self, [dim, keepdim,] dtype).
Reduction reduction_of(const Call& call) {
  const Tensor& self = call.tensor(0);
  return call.size() > 2 ? Reduction(self, call.integers(1), call.flag(2)) : Reduction(self, {}, false);
}

const Native sum("sum sum.dim_IntList", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const auto given_dtype = call[call.size() - 1].toOptional<ScalarType>();
  const ScalarType dtype = given_dtype.value_or(self.is_floating_point() ? self.scalar_type() : at::kLong);
  if (!dtype_of(dtype)) return false;
  return call.returns(reduce(call.name, self, reduction_of(call), ReduceOp::Sum, dtype, dtype));
});

const Native mean("mean mean.dim", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const ScalarType dtype = call[call.size() - 1].toOptional<ScalarType>().value_or(self.scalar_type());
  if (!dtype_of(dtype) || !c10::isFloatingType(dtype)) return false;
  const Reduction shape = reduction_of(call);
  const Tensor totals = reduce(call.name, self, shape, ReduceOp::Sum, computed_as(dtype), computed_as(dtype));
  return call.returns(finish(call.name, totals, dtype, [&](Term total) { return total / shape.count; }));
});

const Native cumsum("cumsum", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const auto given_dtype = call[2].toOptional<ScalarType>();
  const ScalarType dtype = given_dtype.value_or(self.is_floating_point() ? self.scalar_type() : at::kLong);
  if (self.dim() == 0 || self.numel() == 0 || !dtype_of(dtype) || dtype == at::kBool) return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  const at::DimVector sizes{c10::multiply_integers(self.sizes().slice(0, dim)), self.size(dim), -1};
  const Tensor sums = empty(self.sizes(), c10::isFloatingType(dtype) ? computed_as(dtype) : at::kLong);
  record(call.name, {Op::Scan},
         {contiguous(call.name, converted(call.name, self, dtype), sums.scalar_type()).view(sizes)},
         {sums.view(sizes)});
  return call.returns(converted(call.name, sums, dtype));
});

template <ReduceOp reduce_op>
bool extreme(Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.size() > 1 ? call.integers(1) : at::DimVector();
  const bool keepdim = call.size() > 2 && call.flag(2);
  if (self.numel() == 0) return false;
  return call.returns(
      reduce(call.name, self, Reduction(self, dim, keepdim), reduce_op, self.scalar_type(), self.scalar_type()));
}

const Native amax("amax max", extreme<ReduceOp::Max>);
const Native amin("amin min", extreme<ReduceOp::Min>);

const Native logsumexp("logsumexp", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.integers(1);
  const bool keepdim = call.flag(2);
  if (!self.is_floating_point() || self.numel() == 0 || dim.empty()) return false;
  const Reduction shape(self, dim, keepdim);
  const ScalarType dtype = computed_as(self.scalar_type());
  // The shift is kept finite, because an infinite one would turn an infinite term into NaN.
  const double largest = dtype == at::kFloat ? FLT_MAX : DBL_MAX;
  const Tensor shift = reduce(call.name, self, shape, ReduceOp::Max, dtype, dtype,
                              [&](Term x) { return apply(F::Clamp, x, -largest, largest); });
  const Tensor totals = reduce(call.name, self, shape, ReduceOp::Sum, dtype, dtype,
                               [&](Term x) { return apply(F::Exp, x - x.expression->load(shape.aligned(shift))); });
  return call.returns(finish(call.name, totals, self.scalar_type(),
                             [&](Term total) { return apply(F::Log, total) + total.expression->load(shift); }));
});

template <ReduceOp reduce_op>
bool any_or_all(Call& call) {
  const Tensor& self = call.tensor(0);
  const bool has_dim = call.size() > 1 && !call[1].isNone();
  const at::DimVector dim = has_dim ? call.integers(1) : at::DimVector();
  const bool keepdim = call.size() > 2 && call.flag(2);
  // For these two ops, an empty list of dimensions means none of them.
  if (self.numel() == 0 || (has_dim && dim.empty())) return false;
  return call.returns(reduce(call.name, self, Reduction(self, dim, keepdim), reduce_op, at::kBool,
                             self.scalar_type() == at::kByte ? at::kByte : at::kBool));
}

const Native any("any any.dim any.dims", any_or_all<ReduceOp::Max>);
const Native all("all all.dim all.dims", any_or_all<ReduceOp::Min>);

// A table of int64 positions stays in the cache up to this length.
constexpr int64_t kMostPositions = 1 << 18;
// Beyond this many pieces, longer ones cost less than more kernels.
constexpr int64_t kMostPieces = 1024;

// The least position at which `self` equals `values`. `position_of(e)` gives the positions of its elements.
Tensor first_match(const char* name, const Tensor& self, const Tensor& values, const Reduction& shape,
                   const auto& position_of) {
  const ScalarType counter = counter_for(self.scalar_type(), shape.count);
  const Tensor first = shape.result(counter);
  Expression e(name, self.sizes(), self.scalar_type());
  const Term found = e.cast(apply(F::Same, e.load(self), e.load(shape.aligned(values))), counter);
  e.reduce(shape.aligned(first), ReduceOp::Min, apply(F::Where, found, position_of(e), shape.count));
  e.record();
  return first;
}

Tensor first_position(const char* name, const Tensor& self, const Tensor& values, const Reduction& shape) {
  const ScalarType counter = counter_for(self.scalar_type(), shape.count);
  at::DimVector reduced(self.sizes());
  for (size_t d = 0; d < reduced.size(); ++d) reduced[d] /= shape.kept[d];
  if (shape.count <= kMostPositions) {
    const Tensor positions = reshaped(converted(name, iota(name, shape.count), counter), reduced);
    return first_match(name, self, values, shape, [&](Expression& e) { return e.load(positions, counter); });
  }

  // For longer reductions, a position is the sum of one term for each dimension, each from a short table of its own.
  // The longest dimension is searched piece by piece.
  const int64_t longest = std::ranges::max_element(reduced) - reduced.begin();
  const int64_t length = reduced[longest];
  const int64_t piece = std::min(length, std::max(kMostPositions, ceil_div(length, kMostPieces)));
  std::vector<Tensor> tables(reduced.size());
  int64_t weight_of_longest = 1;
  for (int64_t d = std::ssize(reduced) - 1, weight = 1; d >= 0; weight *= reduced[d--]) {
    if (reduced[d] == 1) continue;
    if (d == longest) weight_of_longest = weight;
    at::DimVector along(reduced.size(), 1);
    along[d] = d == longest ? piece : reduced[d];
    tables[d] = converted(name, iota(name, along[d]).mul_(weight), counter).view(along);
  }
  Tensor first;
  for (int64_t start = 0; start < length; start += piece) {
    const int64_t size = std::min(piece, length - start);
    const Tensor found = first_match(name, self.narrow(longest, start, size), values, shape, [&](Expression& e) {
      Term position = e.constant(start * weight_of_longest, counter);
      for (int64_t d = 0; d < std::ssize(tables); ++d) {
        if (tables[d].defined())
          position = position + e.load(d == longest ? tables[d].narrow(d, 0, size) : tables[d], counter);
      }
      return position;
    });
    first = first.defined() ? first.minimum(found) : found;
  }
  return first;
}

// The extreme, and the first position that holds it. NaN counts as the extreme.
template <ReduceOp reduce_op, bool with_values>
bool extreme_position(Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.integers(1);
  const bool keepdim = call.flag(2);
  if (self.numel() == 0 || (!with_values && self.scalar_type() == at::kBool)) return false;
  const Reduction shape(self, dim, keepdim);
  // One thread searches a row, so a few very long ones are left to the reductions.
  constexpr int64_t kShortestRow = 64, kLongestRow = 1 << 18;
  if (self.scalar_type() == at::kFloat && self.is_contiguous() && shape.count >= kShortestRow &&
      shape.count <= kLongestRow && shape.count == self.size(-1) && shape.kept.back() == 1 &&
      engine().supports(Op::Extreme, DType::F32)) {
    const Tensor extremes = shape.result(at::kFloat);
    const Tensor positions = shape.result(at::kLong);
    record(call.name, {Op::Extreme, Sorting{.descending = reduce_op == ReduceOp::Max}}, {self}, {extremes, positions});
    return with_values ? call.returns(extremes, positions) : call.returns(positions);
  }
  const Tensor values = reduce(call.name, self, shape, reduce_op, self.scalar_type(), self.scalar_type());
  const Tensor indices = converted(call.name, first_position(call.name, self, values, shape), at::kLong);
  return with_values ? call.returns(values, indices) : call.returns(indices);
}

const Native argmax("argmax", extreme_position<ReduceOp::Max, false>);
const Native argmin("argmin", extreme_position<ReduceOp::Min, false>);
const Native max_dim("max.dim", extreme_position<ReduceOp::Max, true>);
const Native min_dim("min.dim", extreme_position<ReduceOp::Min, true>);

template <bool root, bool with_mean>
bool var_or_std(Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dim = call.integers(1);
  const c10::Scalar correction = call[2].isNone() ? 1 : call.scalar(2);
  const bool keepdim = call.flag(3);
  if (!self.is_floating_point() || self.numel() == 0 || correction.isComplex()) return false;
  const Reduction shape(self, dim, keepdim);
  const double freedom = shape.count - correction.toDouble();
  if (!(freedom > 0)) return false;
  // In double, as the CPU does: a float mean would spoil the variance of values far from zero.
  const Moments moments = record_moments(call.name, self, shape.kept, at::kDouble);
  const Tensor result = finish(call.name, moments.squares.view(shape.sizes), self.scalar_type(), [&](Term squares) {
    return root ? apply(F::Sqrt, squares / freedom) : squares / freedom;
  });
  return with_mean ? call.returns(result, converted(call.name, moments.mean.view(shape.sizes), self.scalar_type()))
                   : call.returns(result);
}

const Native var("var.correction", var_or_std<false, false>);
const Native var_mean("var_mean.correction", var_or_std<false, true>);
const Native deviation("std.correction", var_or_std<true, false>);
const Native std_mean("std_mean.correction", var_or_std<true, true>);

const Native vector_norm("linalg_vector_norm", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::Scalar ord = call.scalar(1);
  const at::DimVector dim = call.integers(2);
  const bool keepdim = call.flag(3);
  const ScalarType dtype = call[4].toOptional<ScalarType>().value_or(self.scalar_type());
  if (!self.is_floating_point() || self.numel() == 0 || ord.isComplex() || !c10::isFloatingType(dtype) ||
      !dtype_of(dtype) || c10::promoteTypes(self.scalar_type(), dtype) != dtype)
    return false;
  const double order = ord.toDouble();
  const Reduction shape(self, dim, keepdim);
  if (order == 2 && shape.count > 1) {
    const Tensor squares =
        reduce(call.name, self, shape, ReduceOp::Sum, dtype, computed_as(dtype), [](Term x) { return x * x; });
    return call.returns(finish(call.name, squares, dtype, [](Term total) { return apply(F::Sqrt, total); }));
  }
  if (order == 0)
    return call.returns(
        reduce(call.name, self, shape, ReduceOp::Sum, dtype, dtype, [](Term x) { return apply(F::Ne, x, 0); }));
  if (order == 1 || std::isinf(order) || shape.count == 1) {
    const ReduceOp reduce_op = order == 1 ? ReduceOp::Sum : order < 0 ? ReduceOp::Min : ReduceOp::Max;
    return call.returns(
        reduce(call.name, self, shape, reduce_op, dtype, dtype, [](Term x) { return apply(F::Abs, x); }));
  }
  const Tensor powers = reduce(call.name, self, shape, ReduceOp::Sum, dtype, computed_as(dtype),
                               [&](Term x) { return apply(F::Pow, apply(F::Abs, x), order); });
  return call.returns(finish(call.name, powers, dtype, [&](Term total) { return apply(F::Pow, total, 1 / order); }));
});

// The older op, which C++ code such as weight norm's still calls.
const Native norm("norm.ScalarOpt_dim", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::Scalar p = call[1].isNone() ? 2 : call.scalar(1);
  const at::DimVector dim = call.integers(2);
  const bool keepdim = call.flag(3);
  return self.is_floating_point() && self.numel() > 0 && !p.isComplex() &&
         call.returns(at::linalg_vector_norm(self, p, IntArrayRef(dim), keepdim));
});

}  // namespace
}  // namespace singa::aten
