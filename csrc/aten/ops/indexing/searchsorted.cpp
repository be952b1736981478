// searchsorted and bucketize, as a binary search of which each step is one gather for all the values.
#include <ATen/native/TypeProperties.h>

#include <bit>

#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

bool record_search(Call& call, const Tensor& sorted, const Tensor& values, bool out_int32, bool right) {
  const ScalarType dtype = at::native::result_type(at::TensorList{sorted, values});
  if (sorted.dim() == 0 || sorted.numel() == 0 || values.numel() == 0 || dtype == at::kBool) return false;
  const auto rows_of = [](const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 1); };
  if (sorted.dim() > 1 && (values.dim() != sorted.dim() || rows_of(values) != rows_of(sorted))) return false;
  if (out_int32 && sorted.size(-1) >= std::numeric_limits<int32_t>::max()) return false;
  const Tensor found = search_rows(call.name, converted(call.name, sorted, dtype), converted(call.name, values, dtype),
                                   right ? F::Gt : F::Ge);
  return call.returns(converted(call.name, found, out_int32 ? at::kInt : at::kLong));
}

const Native searchsorted("searchsorted.Tensor", [](Call& call) {
  const Tensor& sorted_sequence = call.tensor(0);
  const Tensor& self = call.tensor(1);
  const bool out_int32 = call.flag(2);
  const bool right = call.flag(3);
  const std::string_view side = call[4].isNone() ? (right ? "right" : "left") : call[4].toStringView();
  const Tensor& sorter = call.tensor(5);
  if (sorter.defined() || (side != "right" && (side != "left" || right))) return false;
  return record_search(call, sorted_sequence, self, out_int32, side == "right");
});

const Native bucketize("bucketize.Tensor", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& boundaries = call.tensor(1);
  const bool out_int32 = call.flag(2);
  const bool right = call.flag(3);
  return boundaries.dim() == 1 && record_search(call, boundaries, self, out_int32, right);
});

}  // namespace

// It probes the elements that the CPU's search does, so the two agree on rows that hold NaN too.
Tensor search_rows(const char* name, const Tensor& sorted, const Tensor& values, Formula stops) {
  const int64_t length = sorted.size(-1);
  const Tensor table = sorted.reshape({-1, length});
  const Tensor wanted = values.reshape({table.size(0), -1});
  const IntArrayRef sizes = wanted.sizes();
  Tensor first = filled(name, sizes, at::kLong, 0);
  Tensor count = filled(name, sizes, at::kLong, length);  // of the elements that are still in question
  for (int step = std::bit_width(static_cast<uint64_t>(length)); step > 0; --step) {
    const auto half = [&](Expression& e) { return apply(F::ShiftRight, e.load(count, at::kLong), 1); };
    const Tensor middle = evaluated(name, sizes, at::kLong, [&](Expression& e) { return e.load(first) + half(e); });
    const Lookup probe = look_up(name, table, 1, middle, {.has_ignored = true, .ignored = length});
    const Tensor next_first = empty(sizes, at::kLong);
    const Tensor next_count = empty(sizes, at::kLong);
    Expression e(name, sizes, table.scalar_type());
    const Term is_past = e.cast(apply(stops, e.gather(probe), e.load(wanted)), at::kLong);
    const Term left = e.load(count, at::kLong), start = e.load(first, at::kLong), before = half(e);
    const Term stays = apply(F::Or, is_past, apply(F::Not, left));
    e.store(next_first, apply(F::Where, stays, start, start + before + 1));
    e.store(next_count, apply(F::Where, stays, before, left - before - 1));
    e.record();
    first = next_first;
    count = next_count;
  }
  return first.view(values.sizes());
}

}  // namespace singa::aten
