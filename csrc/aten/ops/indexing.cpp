// Lookups along one dimension, and their gradients.
#include "aten/ops/indexing.h"

#include "aten/native.h"

namespace singa::aten {
namespace {

using Kind = Error::Kind;

bool is_index(const Tensor& index) {
  return index.numel() > 0 && (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
}
bool is_table(const Tensor& table) { return table.dim() > 0 && table.numel() > 0; }
bool is_summable(ScalarType dtype) { return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kLong; }

at::DimVector with_size(IntArrayRef sizes, int64_t dim, int64_t size) {
  at::DimVector result(sizes);
  result[dim] = size;
  return result;
}

// The index as a vector along `dim`.
Tensor along(const Tensor& index, int64_t dim, int64_t rank) {
  return index.reshape(with_size(at::DimVector(rank, 1), dim, index.numel()));
}

// Whether torch.gather's index stays within the table in the other dimensions.
bool fits_within(const Tensor& index, const Tensor& table, int64_t dim) {
  if (index.dim() != table.dim()) return false;
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (d != dim && index.size(d) > table.size(d)) return false;
  }
  return true;
}

void scatter_into(const char* name, const Tensor& table, const Tensor& index, const Tensor& values,
                  const Indexing& rule) {
  record(name, operation(Op::ScatterAdd, rule),
         {table, converted(name, index, at::kLong).expand(values.sizes()), values}, {table});
}

// index_add and scatter_add, in place or not.
template <bool in_place>
bool add_scattered(Call& call, const Tensor& index, const Tensor& values, const Indexing& rule) {
  const Tensor self = call.tensor(0);
  if (!is_summable(self.scalar_type()) || values.dtype() != self.dtype()) return false;
  if (!in_place) return call.returns(record_scatter_sum(call.name, self, self.sizes(), index, values, rule));
  if (!self.is_non_overlapping_and_dense() || self.is_alias_of(index) || self.is_alias_of(values)) return false;
  scatter_into(call.name, self, index, values, rule);
  return call.returns(self);
}

template <bool in_place>
bool index_add(Call& call) {
  const Tensor self = call.tensor(0), index = call.tensor(2);
  Tensor values = call.tensor(3);
  if (!is_table(self) || !is_index(index) || index.dim() != 1 || !fits(call.scalar(4), values.scalar_type()))
    return false;
  const int64_t dim = c10::maybe_wrap_dim(call.integer(1), self.dim());
  if (values.sizes() != IntArrayRef(with_size(self.sizes(), dim, index.numel()))) return false;
  if (call.scalar(4).toDouble() != 1) {
    if (!values.is_floating_point()) return false;
    values = values.mul(call.scalar(4));
  }
  return add_scattered<in_place>(call, along(index, dim, self.dim()), values, {.dim = dim});
}

template <bool in_place>
bool scatter_add(Call& call) {
  const Tensor self = call.tensor(0), index = call.tensor(2), values = call.tensor(3);
  if (!is_table(self) || !is_index(index)) return false;
  const int64_t dim = c10::maybe_wrap_dim(call.integer(1), self.dim());
  if (!fits_within(index, self, dim) || !fits_within(index, values, -1)) return false;
  return add_scattered<in_place>(call, index, values.as_strided(index.sizes(), values.strides()),
                                 {.dim = dim, .error = Kind::Runtime});
}

const Native index_add_new("index_add", index_add<false>), index_add_in_place("index_add_", index_add<true>);
const Native scatter_add_new("scatter_add", scatter_add<false>),
    scatter_add_in_place("scatter_add_", scatter_add<true>);

const Native index_select("index_select", [](Call& call) {
  const Tensor self = call.tensor(0), index = call.tensor(2);
  if (!is_table(self) || !is_index(index) || index.dim() > 1) return false;
  const int64_t dim = c10::maybe_wrap_dim(call.integer(1), self.dim());
  const Indexing rule{.dim = dim, .error = dim == 1 ? Kind::Runtime : Kind::Index};  // as the CPU has it
  return call.returns(
      record_gather(call.name, self, along(index, dim, self.dim()), with_size(self.sizes(), dim, index.numel()), rule));
});

const Native gather("gather", [](Call& call) {
  const Tensor self = call.tensor(0), index = call.tensor(2);
  if (!is_table(self) || !is_index(index)) return false;
  const int64_t dim = c10::maybe_wrap_dim(call.integer(1), self.dim());
  return fits_within(index, self, dim) &&
         call.returns(record_gather(call.name, self, index, index.sizes(), {.dim = dim, .error = Kind::Runtime}));
});

// x[i] and x[:, i]. Only contiguous operands are sure to give eager a contiguous result.
const Native index("index.Tensor", [](Call& call) {
  const Tensor self = call.tensor(0);
  const auto items = call[1].toListRef();
  const auto given = [](const c10::IValue& item) { return item.isTensor() && item.toTensor().defined(); };
  if (!is_table(self) || !self.is_contiguous() || std::ssize(items) > self.dim() ||
      std::ranges::count_if(items, given) != 1)
    return false;
  const int64_t dim = std::ranges::find_if(items, given) - items.begin();
  Tensor positions = items[dim].toTensor();
  if (!is_index(positions) || !positions.is_contiguous()) return false;
  at::DimVector sizes(self.sizes());
  sizes.insert(sizes.erase(sizes.begin() + dim), positions.sizes().begin(), positions.sizes().end());
  const Tensor rows =
      record_gather(call.name, self, along(positions, dim, self.dim()), with_size(self.sizes(), dim, positions.numel()),
                    {.dim = dim, .wrap_negative = true});
  return call.returns(rows.view(sizes));
});

const Native embedding_backward("embedding_dense_backward", [](Call& call) {
  const Tensor grad = call.tensor(0), index = call.tensor(1);
  const int64_t rows = call.integer(2), padding = call.integer(3);
  if (!is_index(index) || !is_table(grad) || !grad.is_floating_point() ||
      grad.sizes().slice(0, grad.dim() - 1) != index.sizes() || rows <= 0 || call.flag(4)) {
    return false;
  }
  const int64_t width = grad.size(-1);
  return call.returns(record_scatter_sum(call.name, {}, {rows, width}, along(index, 0, 2),
                                         grad.reshape({index.numel(), width}),
                                         {.has_ignored = true, .ignored = padding}));
});

}  // namespace

Tensor record_gather(const char* name, const Tensor& table, const Tensor& index, IntArrayRef sizes,
                     const Indexing& rule) {
  const Tensor out = empty(sizes, table.scalar_type());
  record(name, operation(Op::Gather, rule), {table, converted(name, index, at::kLong).expand(sizes)}, {out});
  return out;
}

Tensor record_scatter_sum(const char* name, const Tensor& start, IntArrayRef sizes, const Tensor& index,
                          const Tensor& values, const Indexing& rule) {
  const Tensor sums = empty(sizes, computed_as(values.scalar_type())), out = empty(sizes, values.scalar_type());
  start.defined() ? record_copy(name, sums, start) : record_fill(name, sums, 0);
  scatter_into(name, sums, index, converted(name, values, sums.scalar_type()), rule);
  // A failed write in place leaves the old value readable, and a new result must raise instead.
  // The planner gives `out` the memory of `sums`, so nothing moves.
  record_copy(name, out, sums);
  return out;
}

}  // namespace singa::aten
