// Rewrites the gathers and scatters that the recorders do not take as ones that they do: subscripts with masks, with
// indices on the host or far apart, or that pick nothing, and scatters into tables of a narrow dtype.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_index_put_impl.h>

#include "aten/fallback/decomposition.h"
#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

// A subscript that has one int64 or int32 tensor on the device, or none, for each dimension of the table.
class PlainSubscript {
 public:
  PlainSubscript(const char* name, const Tensor& self, Indices items) : table(self) {
    if (!is_plain(self) || !fits_table(items)) return;
    for (const c10::IValue& item : items) add(name, item.isTensor() ? item.toTensor() : kNoTensor);
    indices_.resize(self.dim());
    for (const Tensor& index : indices_) {
      if (!index.defined()) continue;
      if (!at::are_expandable(shape_, index.sizes())) return;
      shape_ = at::infer_size_dimvector(shape_, index.sizes());
    }
    gather_dimensions();
    const auto first = std::ranges::find_if(indices_, &Tensor::defined);
    if (first == indices_.end()) return;
    for (auto index = indices_.begin(); index != indices_.end(); ++index) {
      if (index == first) picked.append(shape_);
      if (!index->defined()) picked.push_back(table.size(index - indices_.begin()));
    }
    picks_nothing = c10::multiply_integers(shape_) == 0 && table.numel() > 0;
    is_new = changed_ || picks_nothing;
  }

  c10::List<std::optional<Tensor>> list() const {
    c10::List<std::optional<Tensor>> result;
    for (const Tensor& index : indices_) result.push_back(index.defined() ? std::optional(index) : std::nullopt);
    return result;
  }

  Tensor table;
  at::DimVector picked;  // the sizes of what it picks
  bool picks_nothing = false;
  bool is_new = false;  // it is valid, and differs from the given subscript

 private:
  bool fits_table(Indices items) const {
    int64_t dim = 0;
    for (const c10::IValue& item : items) {
      const Tensor& index = item.isTensor() ? item.toTensor() : kNoTensor;
      const bool is_mask = index.defined() && index.scalar_type() == at::kBool;
      const int64_t first = std::exchange(dim, dim + (is_mask ? index.dim() : 1));
      if (dim > table.dim()) return false;
      if (!index.defined()) continue;
      if (!(is_plain(index) || (index.is_cpu() && index.layout() == at::kStrided))) return false;
      if (is_mask ? index.dim() == 0 || index.sizes() != table.sizes().slice(first, index.dim())
                  : index.scalar_type() != at::kLong && index.scalar_type() != at::kInt)
        return false;
    }
    return true;
  }

  void add(const char* name, const Tensor& given) {
    const Tensor index = given.defined() && given.is_cpu() ? given.to(table.device()) : given;
    const bool is_mask = index.defined() && index.scalar_type() == at::kBool;
    changed_ |= is_mask || !index.is_same(given);
    if (!is_mask) return indices_.push_back(index);
    if (index.dim() == 1) return indices_.push_back(true_positions(name, index));
    for (const Tensor& coordinate : index.nonzero().unbind(1)) indices_.push_back(coordinate);
  }

  // Indexed dimensions that are not neighbours come first in the result.
  void gather_dimensions() {
    const auto first = std::ranges::find_if(indices_, &Tensor::defined);
    if (std::is_partitioned(first, indices_.end(), std::mem_fn(&Tensor::defined))) return;
    at::DimVector order;
    std::vector<Tensor> reordered;
    for (const bool indexed : {true, false}) {
      for (int64_t d = 0; d < table.dim(); ++d) {
        if (indices_[d].defined() != indexed) continue;
        order.push_back(d);
        reordered.push_back(indices_[d]);
      }
    }
    table = table.permute(order);
    indices_ = std::move(reordered);
    changed_ = true;
  }

  std::vector<Tensor> indices_;
  at::DimVector shape_;  // of the indices, broadcast
  bool changed_ = false;
};

const Decomposition plain_index("index.Tensor", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const PlainSubscript s(call.name, self, call[1].toListRef());
  return s.is_new && call.returns(s.picks_nothing ? empty(s.picked, self.scalar_type()) : s.table.index(s.list()));
});

const Decomposition plain_index_put("_index_put_impl_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& given_values = call.tensor(2);
  const bool accumulate = call.flag(3);
  const bool unsafe = call.flag(4);
  const bool is_host_number = given_values.is_cpu() && given_values.dim() == 0;
  if (!is_plain(self) || given_values.dtype() != self.dtype() || !(is_host_number || is_plain(given_values)) ||
      given_values.is_alias_of(self))
    return false;
  if (is_host_number) {
    Tensor table = self;
    return call.returns(at::_index_put_impl_(table, call[1].toOptionalTensorList(), given_values.to(self.device()),
                                             accumulate, unsafe));
  }
  PlainSubscript s(call.name, self, call[1].toListRef());
  if (!s.is_new || !at::is_expandable_to(given_values.sizes(), s.picked)) return false;
  if (!s.picks_nothing) at::_index_put_impl_(s.table, s.list(), given_values, accumulate, unsafe);
  return call.returns(self);
});

// Copying a table costs more than the CPU's scatter does, once it has this many elements and is mostly left as it is.
constexpr int64_t kSmallTable = 1 << 16;
constexpr int64_t kMostCopiedPerValue = 8;

// Scatters into a contiguous copy of the table in its compute type. The values are the argument at `position`.
bool scatter_into_copy(const std::string& overload, size_t position, Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::IValue& values = call[position];
  if (!is_plain(self) || self.dim() == 0 || at::has_internal_overlap(self) == at::MemOverlap::Yes) return false;
  const ScalarType dtype = self.scalar_type();
  const ScalarType wide = self.is_floating_point() ? computed_as(dtype) : at::kLong;
  const bool in_place = std::string_view(call.name).ends_with('_');
  if (wide == dtype && (!in_place || self.is_contiguous())) return false;
  if (values.isTensor() ? !is_plain(values.toTensor()) || values.toTensor().scalar_type() != dtype
                        : !fits(values.toScalar(), dtype) || (wide == at::kLong && values.isDouble()))
    return false;
  torch::jit::Stack stack;
  int64_t touched = 0;
  for (size_t i = 0; i < call.size(); ++i) {
    stack.push_back(call[i]);
    if (i == 0 || !call[i].isTensor()) continue;
    if (in_place && call.tensor(i).is_alias_of(self)) return false;
    touched = std::max(touched, call.tensor(i).numel());
  }
  if (in_place && self.numel() > std::max(kSmallTable, kMostCopiedPerValue * touched) && may_prefer_fallback())
    return false;
  stack[0] = contiguous(call.name, self, wide);
  if (values.isTensor()) stack[position] = converted(call.name, values.toTensor(), wide);
  c10::Dispatcher::singleton().findSchema(operator_name(overload))->callBoxed(stack);
  const Tensor& result = stack[0].toTensor();
  if (in_place) record_copy(call.name, self, result);
  return call.returns(in_place ? self : converted(call.name, result, dtype));
}

[[maybe_unused]] const bool scatters_are_widened = [] {
  const auto add = [](const char* overload, size_t position) {
    Decomposition(overload, std::bind_front(scatter_into_copy, std::string(overload), position));
  };
  for (const char* overload :
       {"index_add", "index_add_", "index_copy", "index_copy_", "index_fill_.int_Scalar", "scatter_add", "scatter_add_",
        "scatter.src", "scatter_.src", "scatter.value", "scatter_.value", "scatter_reduce.two", "scatter_reduce_.two"})
    add(overload, 3);
  add("_index_put_impl_", 2);
  return true;
}();

}  // namespace
}  // namespace singa::aten
