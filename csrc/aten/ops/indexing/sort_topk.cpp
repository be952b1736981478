#include "aten/native.h"

namespace singa::aten {
namespace {

// Returns the first `kept` elements in order along the dimension, or else all of them, and their positions.
bool record_sort(Call& call, const Tensor& self, int64_t dim, std::optional<int64_t> kept, const Sorting& rule) {
  if (self.dim() == 0 || self.numel() == 0 || self.scalar_type() == at::kBool) return false;
  const Tensor rows = self.transpose(dim, -1);
  if (kept && (*kept < 1 || *kept > rows.size(-1))) return false;
  at::DimVector sizes(rows.sizes());
  sizes.back() = kept.value_or(sizes.back());
  const ScalarType computed = self.is_floating_point() ? computed_as(self.scalar_type()) : at::kLong;
  const Tensor values = empty(sizes, computed);
  const Tensor positions = empty(sizes, at::kLong);
  record(call.name, {Op::Sort, rule}, {contiguous(call.name, rows, computed)}, {values, positions});
  // As on the CPU, a full sort keeps the input's order of dimensions, and topk is contiguous.
  const auto arranged = [&](const Tensor& tensor, ScalarType dtype) {
    const Tensor source = tensor.transpose(dim, -1);
    const Tensor out = kept ? empty(source.sizes(), dtype) : empty_like(self, dtype);
    record_copy(call.name, out, source);
    return out;
  };
  return call.returns(arranged(values, self.scalar_type()), arranged(positions, at::kLong));
}

const Native topk("topk", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t k = call.integer(1);
  const int64_t dim = call.integer(2);
  const bool largest = call.flag(3);
  const bool sorted = call.flag(4);
  return record_sort(call, self, dim, k, {.descending = largest, .stable = false, .sorted = sorted});
});

// The sort is stable whether or not the call asks for that.
const Native sort("sort.stable", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const int64_t dim = call.integer(2);
  const bool descending = call.flag(3);
  return record_sort(call, self, dim, {}, {.descending = descending, .stable = true, .sorted = true});
});

}  // namespace
}  // namespace singa::aten
