// torch.segment_reduce along the first dimension, as a scatter by each row's segment.
#include "aten/native.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

// A table has a row for each segment. It also has a spare row at each end, which takes the data that lies before the
// first segment or after the last.
class Segments {
 public:
  Segments(const char* name, const Tensor& data, std::string_view reduce, const Tensor& lengths, const Tensor& offsets)
      : name_(name), data_(data), given_(offsets.defined() ? offsets : lengths), has_offsets_(offsets.defined()) {
    averages = reduce == "mean";
    reduce_op = reduce == "sum" || averages ? ReduceOp::Sum
                : reduce == "max"           ? ReduceOp::Max
                : reduce == "min"           ? ReduceOp::Min
                                            : ReduceOp::None;
  }

  bool valid(int64_t axis) const {
    return reduce_op != ReduceOp::None && data_.is_floating_point() && data_.dim() > 0 &&
           (axis == 0 || axis == -data_.dim()) && given_.defined() && given_.dim() == 1 && count() > 0 &&
           (given_.scalar_type() == at::kLong || given_.scalar_type() == at::kInt);
  }

  // Records the checks, and finds each row's segment.
  void locate(bool must_cover) {
    const int64_t rows = data_.size(0);
    const Tensor bounds = has_offsets_ ? converted(name_, given_, at::kLong) : zeros(count() + 1);
    if (!has_offsets_) record_copy(name_, bounds.slice(0, 1), given_.cumsum(0));
    lengths = bounds.slice(0, 1).sub(bounds.slice(0, 0, -1));
    const Tensor misfit = must_cover && !has_offsets_ ? bounds[-1].ne(rows) : bounds[-1].gt(rows);
    const Tensor zero = zero_unless(name_, lengths.lt(0).any().logical_or(bounds[0].lt(0)).logical_or(misfit),
                                    "a segment has a negative length, or the segments do not fit the data");
    const Tensor marks = zeros(rows + 1);
    Expression e(name_, bounds.sizes(), at::kLong);
    e.scatter(look_up(name_, marks, 0, bounds.add(zero), {}), ReduceOp::Sum, e.constant(1));
    e.record();
    numbers_ = along(marks.slice(0, 0, rows).cumsum(0), 0, data_.dim());
    lengths = along(lengths, 0, data_.dim());
  }

  at::DimVector result_sizes(int64_t spare = 0) const { return with_size(data_.sizes(), 0, count() + spare); }

  Tensor table(const c10::Scalar& value) const {
    const Tensor result = empty(result_sizes(2), computed_as(data_.scalar_type()));
    record_fill(name_, result, value);
    return result;
  }

  Tensor table_of(const Tensor& values) const {
    const Tensor result = table(0);
    record_copy(name_, inner(result), values);
    return result;
  }

  static Tensor inner(const Tensor& table) { return table.slice(0, 1, -1); }
  Lookup by_row(const Tensor& table) const { return look_up(name_, table, 0, numbers_, {}); }

  ReduceOp reduce_op;
  bool averages;
  Tensor lengths;

 private:
  int64_t count() const { return given_.numel() - has_offsets_; }

  Tensor zeros(int64_t size) const {
    const Tensor result = empty({size}, at::kLong);
    record_fill(name_, result, 0);
    return result;
  }

  const char* name_;
  Tensor data_, given_, numbers_;
  bool has_offsets_;
};

const Native segment_reduce("segment_reduce", [](Call& call) {
  const Tensor& data = call.tensor(0);
  const std::string_view reduce = call[1].toStringView();
  const Tensor& lengths = call.tensor(2);
  const Tensor& offsets = call.tensor(4);
  const int64_t axis = call.integer(5);
  const bool unsafe = call.flag(6);
  const auto initial = call[7].toOptional<c10::Scalar>();
  Segments s(call.name, data, reduce, lengths, offsets);
  if (!s.valid(axis) || (initial && !fits(*initial, data.scalar_type()))) return false;
  s.locate(!unsafe);
  const Tensor totals = s.table(initial.value_or(initial_value(s.reduce_op)));
  const Tensor out = empty(s.result_sizes(), data.scalar_type());
  Expression rows(call.name, data.sizes(), data.scalar_type());
  Expression e(call.name, out.sizes(), data.scalar_type());
  rows.scatter(s.by_row(totals), s.reduce_op, rows.load(data));
  rows.record();
  // An empty segment's mean is the initial value, or NaN.
  const Term total = e.load(s.inner(totals));
  e.store(out, s.averages ? total / apply(F::Max, e.load(s.lengths), initial.has_value()) : total);
  e.record();
  return call.returns(out);
});

const Native segment_backward("_segment_reduce_backward", [](Call& call) {
  const Tensor& grad = call.tensor(0);
  const Tensor& output = call.tensor(1);
  const Tensor& data = call.tensor(2);
  const std::string_view reduce = call[3].toStringView();
  const Tensor& lengths = call.tensor(4);
  const Tensor& offsets = call.tensor(5);
  const int64_t axis = call.integer(6);
  Segments s(call.name, data, reduce, lengths, offsets);
  if (!s.valid(axis) || !alike_floats(grad, output) || grad.dtype() != data.dtype() ||
      grad.sizes() != IntArrayRef(s.result_sizes()))
    return false;
  s.locate(false);
  const Tensor out = empty(data.sizes(), data.scalar_type());
  Expression e(call.name, data.sizes(), data.scalar_type());
  Term share = e.gather(s.by_row(s.table_of(s.averages ? grad.div(s.lengths) : grad)));
  if (s.reduce_op != ReduceOp::Sum) {
    const Lookup extremes = s.by_row(s.table_of(output));
    const Lookup ties = s.by_row(s.table(0));
    const auto is_extreme = [&](Expression& x) { return apply(F::Same, x.load(data), x.gather(extremes)); };
    Expression count(call.name, data.sizes(), data.scalar_type());
    count.scatter(ties, ReduceOp::Sum, is_extreme(count));
    count.record();
    // PyTorch divides only a positive gradient among equal extremes.
    share = apply(F::Where, is_extreme(e), apply(F::Where, apply(F::Gt, share, 0), share / e.gather(ties), share), 0);
  }
  e.store(out, share);
  e.record();
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
