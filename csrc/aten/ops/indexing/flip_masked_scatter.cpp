// flip and masked_scatter, which are gathers at positions that they compute.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtilsMulti.h>

#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

// A gather of single elements, as when the innermost dimension is flipped, loses to the CPU's loops beyond this many.
constexpr int64_t kMostGatheredSingly = 1 << 16;

const Native flip("flip", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const at::DimVector dims = call.integers(1);
  const auto flipped = at::dim_list_to_bitset(IntArrayRef(dims), self.dim());
  const Tensor out = empty_like(self, self.scalar_type());
  if (self.numel() == 0) return call.returns(out);
  at::DimVector long_dims;
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (!flipped[d] || self.size(d) == 1) continue;
    if (out.stride(d) == 1 && self.numel() > kMostGatheredSingly && may_prefer_fallback()) return false;
    long_dims.push_back(d);
  }
  Tensor from = self;
  for (const int64_t d : long_dims) {
    const Tensor backwards = iota(call.name, self.size(d)).neg().add(self.size(d) - 1);
    const Lookup lookup = look_up(call.name, from, d, along(backwards, d, self.dim()), {});
    from = empty_like(self, self.scalar_type());
    Expression e(call.name, self.sizes(), self.scalar_type());
    e.store(from, e.gather(lookup));
    e.record();
  }
  return call.returns(long_dims.empty() ? out.copy_(self) : from);
});

// A mask that is broadcast over the features, as a multimodal model's is, moves whole rows.
const Native masked_scatter("masked_scatter_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mask = call.tensor(1);
  const Tensor& source = call.tensor(2);
  if (mask.scalar_type() != at::kBool || source.dtype() != self.dtype() || self.numel() == 0 ||
      !at::is_expandable_to(mask.sizes(), self.sizes()) || at::has_internal_overlap(self) == at::MemOverlap::Yes ||
      source.is_alias_of(self))
    return false;
  const auto [rows, width] = mask_of_rows(mask.expand(self.sizes()));
  const int64_t available = source.numel() / width;
  if (available == 0 || (width == 1 && self.numel() > kMostGatheredSingly && may_prefer_fallback())) return false;
  const Tensor flags = rows.reshape({-1, 1});
  const Tensor table = source.reshape(-1).slice(0, 0, available * width).reshape({available, width});
  const Indexing rule{.has_ignored = true,
                      .ignored = -1,
                      .error = Error::Kind::Runtime,
                      .message = "Number of elements of source < number of ones in mask"};
  const Lookup lookup = look_up(call.name, table, 0, flags.cumsum(0).mul(flags).sub(1), rule);
  const Tensor values =
      evaluated(call.name, {flags.size(0), width}, self.scalar_type(), [&](Expression& e) { return e.gather(lookup); });
  Expression e(call.name, self.sizes(), self.scalar_type());
  e.store(self, apply(Formula::Where, e.load(mask), e.load(values.view(self.sizes())), e.load(self)));
  e.record();
  return call.returns(self);
});

}  // namespace
}  // namespace singa::aten
