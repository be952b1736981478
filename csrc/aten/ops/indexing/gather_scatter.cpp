// Gathers and scatters along one dimension: index, index_put, index_select, index_add, gather, the scatter ops and an
// embedding's gradient. The tensor that is indexed is called the table.
#include <ATen/ExpandUtils.h>

#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

// Which exception the CPU raises differs from op to op.
constexpr Indexing kAsRuntimeError{.error = Error::Kind::Runtime};

bool is_table(const Tensor& table) { return table.dim() > 0 && table.numel() > 0; }

// Whether torch.gather's index stays within the table in the other dimensions.
bool fits_within(const Tensor& index, const Tensor& table, int64_t dim) {
  if (index.dim() != table.dim()) return false;
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (d != dim && index.size(d) > table.size(d)) return false;
  }
  return true;
}

Tensor gather_into(const char* name, const Tensor& out, const Lookup& lookup) {
  Expression e(name, out.sizes(), out.scalar_type());
  e.store(out, e.gather(lookup));
  e.record();
  return out;
}

Tensor gathered(const char* name, const Lookup& lookup, IntArrayRef sizes) {
  return gather_into(name, empty(sizes, lookup.table.scalar_type()), lookup);
}

// Scatters into `self` if the op is in place, and else into a copy of it.
class Scattering {
 public:
  Scattering(const char* name, const Tensor& self)
      : name_(name), self_(self), in_place_(std::string_view(name_).ends_with('_')) {}

  bool accepts(const Tensor& index, const Tensor& values) const {
    const ScalarType dtype = self_.scalar_type();
    if (!is_table(self_) || !is_index(index) || (values.defined() && values.scalar_type() != dtype)) return false;
    if (dtype != at::kFloat && dtype != at::kDouble && dtype != at::kLong) return false;
    return !in_place_ || (self_.is_non_overlapping_and_dense() && !self_.is_alias_of(index) &&
                          !(values.defined() && self_.is_alias_of(values)));
  }

  // The index is checked before `self` is copied. After a bad index, reading the result then raises, and does not give
  // the copy's value.
  void begin(int64_t dim, const Tensor& index, IntArrayRef sizes, const Indexing& rule) {
    sizes_ = sizes;
    lookup_ = look_up(name_, in_place_ ? self_ : empty(self_.sizes(), self_.scalar_type()), dim, index, rule);
    if (!in_place_) record_copy(name_, table(), self_);
  }

  // A number stands in for undefined values.
  void reduce(ReduceOp reduce_op, const Tensor& values, const c10::Scalar& number = 0) const {
    reduce_into(table(), reduce_op, values, number);
  }

  void reduce_into(const Tensor& alike, ReduceOp reduce_op, const Tensor& values, const c10::Scalar& number) const {
    Expression e(name_, sizes_, alike.scalar_type());
    e.scatter({alike, lookup_.dim, lookup_.offsets}, reduce_op, values.defined() ? e.load(values) : e.constant(number));
    e.record();
  }

  const Tensor& table() const { return lookup_.table; }

 private:
  const char* name_;
  Tensor self_;
  bool in_place_;
  at::DimVector sizes_;
  Lookup lookup_;
};

const Native index_add("index_add index_add_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  const Tensor& source = call.tensor(3);
  const c10::Scalar alpha = call.scalar(4);
  Scattering s(call.name, self);
  if (!s.accepts(index, source) || index.dim() != 1 || !fits(alpha, source.scalar_type())) return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  const bool scales = alpha.toDouble() != 1;
  if (source.sizes() != IntArrayRef(with_size(self.sizes(), dim, index.numel())) ||
      (scales && !source.is_floating_point()))
    return false;
  s.begin(dim, along(index, dim, self.dim()), source.sizes(), {});
  s.reduce(ReduceOp::Sum, scales ? source.mul(alpha) : source);
  return call.returns(s.table());
});

bool lies_in_pairs(const Tensor& t) {
  const auto is_even = [](int64_t number) { return number % 2 == 0; };
  return t.element_size() == 2 && t.stride(-1) == 1 && is_even(t.size(-1)) && is_even(t.storage_offset()) &&
         std::ranges::all_of(t.strides().slice(0, t.dim() - 1), is_even);
}

const Native index_copy("index_copy index_copy_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  const Tensor& source = call.tensor(3);
  if (!is_table(self) || index.dim() != 1 || index.scalar_type() != at::kLong || source.dtype() != self.dtype())
    return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  if (source.sizes() != IntArrayRef(with_size(self.sizes(), dim, index.numel()))) return false;
  // A scatter takes no 16-bit table, so a key-value cache of those is moved as floats, two elements in each.
  const bool in_pairs = dim < self.dim() - 1 && lies_in_pairs(self) && lies_in_pairs(source);
  const Tensor values = in_pairs ? source.view(at::kFloat) : source;
  Scattering s(call.name, in_pairs ? self.view(at::kFloat) : self);
  if (!s.accepts(index, values)) return false;
  s.begin(dim, along(index, dim, self.dim()), values.sizes(), {});
  s.reduce(ReduceOp::None, values);
  return call.returns(s.table().is_alias_of(self) ? self : s.table().view(self.scalar_type()));
});

const Native index_fill("index_fill_.int_Scalar", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  const c10::Scalar value = call.scalar(3);
  Scattering s(call.name, self);
  if (!s.accepts(index, {}) || index.dim() != 1 || index.scalar_type() != at::kLong || !fits(value, self.scalar_type()))
    return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  s.begin(dim, along(index, dim, self.dim()), with_size(self.sizes(), dim, index.numel()), {.wrap_negative = true});
  s.reduce(ReduceOp::None, {}, value);
  return call.returns(s.table());
});

// Checks a scatter of `src`, or of `value` if that is undefined, and begins it. `src` is cut to the index's sizes.
bool begin_scatter(Scattering& s, const Tensor& self, int64_t given_dim, const Tensor& index, Tensor& src,
                   const c10::Scalar& value = 0) {
  if (!s.accepts(index, src)) return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  if (!fits_within(index, self, dim) ||
      !(src.defined() ? fits_within(index, src, -1) : fits(value, self.scalar_type())))
    return false;
  if (src.defined()) src = src.as_strided(index.sizes(), src.strides());
  s.begin(dim, index, index.sizes(), kAsRuntimeError);
  return true;
}

template <ReduceOp reduce_op>
bool scatter(Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  Tensor src = call[3].isTensor() ? call.tensor(3) : Tensor();
  const c10::Scalar value = src.defined() ? 0 : call.scalar(3);
  Scattering s(call.name, self);
  if (!begin_scatter(s, self, dim, index, src, value)) return false;
  s.reduce(reduce_op, src, value);
  return call.returns(s.table());
}

const Native scatter_add("scatter_add scatter_add_", scatter<ReduceOp::Sum>);
const Native scatter_set("scatter.src scatter_.src scatter.value scatter_.value", scatter<ReduceOp::None>);

const Native scatter_reduce("scatter_reduce.two scatter_reduce_.two", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  Tensor src = call.tensor(3);
  const std::string_view reduce = call[4].toStringView();
  const bool include_self = call.flag(5);
  const ReduceOp reduce_op = reduce == "sum" || reduce == "mean" ? ReduceOp::Sum
                             : reduce == "amax"                  ? ReduceOp::Max
                             : reduce == "amin"                  ? ReduceOp::Min
                                                                 : ReduceOp::None;
  Scattering s(call.name, self);
  if (reduce_op == ReduceOp::None || (reduce == "mean" && !self.is_floating_point()) || !src.defined() ||
      !begin_scatter(s, self, dim, index, src))
    return false;
  using Limits = std::numeric_limits<int64_t>;
  const int64_t integer = reduce_op == ReduceOp::Sum ? 0 : reduce_op == ReduceOp::Max ? Limits::min() : Limits::max();
  if (!include_self)
    s.reduce(ReduceOp::None, {}, self.is_floating_point() ? c10::Scalar(initial_value(reduce_op)) : integer);
  s.reduce(reduce_op, src);
  if (reduce != "mean") return call.returns(s.table());
  const Tensor counts = empty_like(s.table(), s.table().scalar_type());
  record_fill(call.name, counts, int{include_self});
  s.reduce_into(counts, ReduceOp::Sum, {}, 1);
  Expression e(call.name, counts.sizes(), counts.scalar_type());
  e.store(s.table(), e.load(s.table()) / apply(Formula::Max, e.load(counts), 1));
  e.record();
  return call.returns(s.table());
});

const Native index_select("index_select", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  if (!is_table(self) || !is_index(index) || index.dim() > 1) return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  const Lookup lookup =
      look_up(call.name, self, dim, along(index, dim, self.dim()), dim == 1 ? kAsRuntimeError : Indexing{});
  return call.returns(gathered(call.name, lookup, with_size(self.sizes(), dim, index.numel())));
});

const Native gather("gather", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t given_dim = call.integer(1);
  const Tensor& index = call.tensor(2);
  if (!is_table(self) || !is_index(index)) return false;
  const int64_t dim = c10::maybe_wrap_dim(given_dim, self.dim());
  return fits_within(index, self, dim) &&
         call.returns(gathered(call.name, look_up(call.name, self, dim, index, kAsRuntimeError), index.sizes()));
});

// A subscript with one tensor of integers, such as x[i] and x[:, i].
struct Subscript {
  Subscript(const Tensor& self, Indices items) {
    const auto given = [](const c10::IValue& item) { return item.isTensor() && item.toTensor().defined(); };
    if (!is_table(self) || std::ssize(items) > self.dim() || std::ranges::count_if(items, given) != 1) return;
    dim = std::ranges::find_if(items, given) - items.begin();
    if (!is_index(items[dim].toTensor())) return;
    index = items[dim].toTensor();
    flat_sizes = with_size(self.sizes(), dim, index.numel());
    sizes = self.sizes();
    sizes.insert(sizes.erase(sizes.begin() + dim), index.sizes().begin(), index.sizes().end());
  }

  Tensor index;  // undefined for other subscripts
  int64_t dim = 0;
  at::DimVector sizes;       // of what is picked
  at::DimVector flat_sizes;  // the same, with the index's dimensions flattened into one
};

const Native index("index.Tensor", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Indices indices = call[1].toListRef();
  if (index_several(call, self, indices)) return true;
  const Subscript s(self, indices);
  if (!s.index.defined() || s.index.dim() == 0) return false;
  // The table and the index are viewed with the result's rank. The index's first dimension lines up with `s.dim`.
  Tensor table = self;
  Tensor index = s.index;
  for (int64_t d = 1; d < s.index.dim(); ++d) table = table.unsqueeze(s.dim + 1);
  for (int64_t d = 0; d < self.dim() - 1; ++d) index = index.unsqueeze(d < s.dim ? 0 : -1);
  at::DimVector strides(table.strides());
  std::fill_n(strides.begin() + s.dim + 1, s.index.dim() - 1, 0);
  const Lookup lookup =
      look_up(call.name, table.as_strided(table.sizes(), strides), s.dim, index, {.wrap_negative = true});
  // Images of one pixel count as contiguous even when their strides are channels-last, which eager keeps.
  const bool is_plain = self.is_contiguous() && self.suggest_memory_format() == at::MemoryFormat::Contiguous;
  if (is_plain && index.is_contiguous()) return call.returns(gathered(call.name, lookup, s.sizes));
  // Eager picks the result's strides from the index, and from the table with no stride in the indexed dimension.
  strides[s.dim] = 0;
  const Tensor out = empty_beside({table.as_strided(s.sizes, strides), index}, self.scalar_type());
  return call.returns(gather_into(call.name, out, lookup));
});

// x[mask] = one value, which needs no list of positions.
bool fill_masked(Call& call, const Tensor& self, Indices items, const Tensor& value) {
  if (items.size() != 1 || !items[0].isTensor() || value.dim() != 0 || value.dtype() != self.dtype()) return false;
  Tensor mask = items[0].toTensor();
  if (!mask.defined() || mask.scalar_type() != at::kBool || mask.dim() > self.dim() ||
      mask.sizes() != self.sizes().slice(0, mask.dim()))
    return false;
  while (mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
  return call.returns(self.masked_fill_(mask, value));
}

const Native index_put("_index_put_impl_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Indices indices = call[1].toListRef();
  const Tensor& values = call.tensor(2);
  const bool accumulate = call.flag(3);
  const bool unsafe = call.flag(4);
  if (!accumulate && fill_masked(call, self, indices, values)) return true;
  if (put_several(call, self, indices, values, accumulate, unsafe)) return true;
  const Subscript subscript(self, indices);
  Scattering s(call.name, self);
  if (!subscript.index.defined() || !s.accepts(subscript.index, values) ||
      !at::is_expandable_to(values.sizes(), subscript.sizes))
    return false;
  s.begin(subscript.dim, along(subscript.index, subscript.dim, self.dim()), subscript.flat_sizes,
          {.wrap_negative = true});
  s.reduce(accumulate ? ReduceOp::Sum : ReduceOp::None, values.expand(subscript.sizes).reshape(subscript.flat_sizes));
  return call.returns(s.table());
});

const Native embedding_backward("embedding_dense_backward", [](Call& call) {
  const Tensor& grad_output = call.tensor(0);
  const Tensor& indices = call.tensor(1);
  const int64_t num_weights = call.integer(2);
  const int64_t padding_idx = call.integer(3);
  const bool scale_grad_by_freq = call.flag(4);
  if (!is_index(indices) || !is_table(grad_output) || !grad_output.is_floating_point() ||
      grad_output.sizes().slice(0, grad_output.dim() - 1) != indices.sizes() || num_weights <= 0 ||
      scale_grad_by_freq) {
    return false;
  }
  const Tensor sums = empty({num_weights, grad_output.size(-1)}, computed_as(grad_output.scalar_type()));
  const Tensor values = grad_output.reshape({indices.numel(), -1});
  const Lookup lookup =
      look_up(call.name, sums, 0, along(indices, 0, 2), {.has_ignored = true, .ignored = padding_idx});
  record_fill(call.name, sums, 0);
  Expression e(call.name, values.sizes(), sums.scalar_type());
  e.scatter(lookup, ReduceOp::Sum, e.load(values));
  e.record();
  return call.returns(converted(call.name, sums, grad_output.scalar_type()));
});

}  // namespace

Tensor offsets_of(const char* name, const Tensor& index, const Indexing& rule) {
  // Libraries for graph networks expand one index over the features. Each of its elements is checked only once.
  at::DimVector sizes(index.sizes());
  for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = index.stride(d) == 0 ? 1 : sizes[d];
  const Tensor distinct = contiguous(name, restrided(index, sizes, index.strides()), at::kLong);
  const Tensor offsets = empty({distinct.numel()}, at::kLong);
  if (offsets.numel() > 0) record(name, {Op::Offsets, rule}, {reshaped(distinct, -1)}, {offsets});
  return reshaped(offsets, sizes);
}

Lookup look_up(const char* name, const Tensor& table, int64_t dim, const Tensor& index, Indexing rule) {
  rule.extent = table.size(dim);
  rule.stride = table.stride(dim);
  return {table, dim, offsets_of(name, index, rule)};
}

Tensor segment_numbers(const char* name, const Tensor& starts, int64_t count) {
  const Tensor marks = empty({count}, at::kLong);
  const Lookup lookup =
      look_up(name, marks, 0, starts, {.has_ignored = true, .ignored = count, .error = Error::Kind::Runtime});
  record_fill(name, marks, 0);
  Expression e(name, starts.sizes(), at::kLong);
  e.scatter(lookup, ReduceOp::Sum, e.constant(1));
  e.record();
  return marks.cumsum(0);
}

Tensor zero_unless(const char* name, const Tensor& wrong, const char* message) {
  const Tensor index = wrong.view(1);
  return look_up(name, index, 0, index, {.error = Error::Kind::Runtime, .message = message}).offsets.squeeze();
}

}  // namespace singa::aten
