// The ops whose results have sizes that depend on data: nonzero, masked_select, unique, bincount and
// repeat_interleave. Each reads one count, and records the rest.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>

#include "aten/errors.h"
#include "aten/ops/indexing/indexing.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

// As on the CPU, the coordinates along each dimension lie together in memory.
const Native nonzero("nonzero", [](Call& call) {
  const Tensor& self = call.tensor(0);
  Tensor rest = true_positions(call.name, converted(call.name, self, at::kBool));
  if (self.dim() == 1) return call.returns(rest.unsqueeze(0).t());
  const Tensor out = empty({self.dim(), rest.numel()}, at::kLong);
  for (int64_t d = self.dim(); d-- > 0 && rest.numel() > 0;) {
    const Tensor outer = d > 0 ? rest.floor_divide(self.size(d)) : Tensor();
    record_copy(call.name, out[d], d > 0 ? rest.sub(outer, self.size(d)) : rest);
    rest = d > 0 ? outer : rest;
  }
  return call.returns(out.t());
});

const Native masked_select("masked_select", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& mask = call.tensor(1);
  if (mask.scalar_type() != at::kBool || !at::are_expandable(self.sizes(), mask.sizes())) return false;
  const at::DimVector sizes = at::infer_size_dimvector(self.sizes(), mask.sizes());
  const auto [rows, width] = mask_of_rows(mask.expand(sizes));
  const Tensor positions = true_positions(call.name, rows);
  if (positions.numel() == 0 || width == 0) return call.returns(empty({0}, self.scalar_type()));
  return call.returns(self.expand(sizes).reshape({-1, width}).index_select(0, positions).view(-1));
});

// The distinct values, each element's number among them, and how often each comes. Those not wanted are empty.
bool record_unique(Call& call, const Tensor& self, bool sorts, bool return_inverse, std::optional<bool> return_counts) {
  if (self.numel() == 0 || self.scalar_type() == at::kBool) return false;
  Tensor values = self.reshape(-1);
  Tensor order;
  if (sorts) std::tie(values, order) = values.sort(std::optional(true), 0, false);
  const Runs runs = find_runs(call.name, values);
  Tensor inverse = empty({0}, at::kLong);
  if (return_inverse)
    inverse =
        (sorts ? empty(order.sizes(), at::kLong).scatter_(0, order, runs.numbers) : runs.numbers).view(self.sizes());
  const Tensor distinct = values.index_select(0, runs.starts);
  if (!return_counts) return call.returns(distinct, inverse);
  if (!*return_counts) return call.returns(distinct, inverse, empty({0}, at::kLong));
  const Tensor ends = at::cat({runs.starts.slice(0, 1), filled(call.name, {1}, at::kLong, self.numel())});
  return call.returns(distinct, inverse, ends.sub(runs.starts));
}

// The values are sorted whether or not the call asks for that.
const Native unique("_unique _unique2", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const bool return_inverse = call.flag(2);
  const std::optional<bool> return_counts = call.size() > 3 ? std::optional(call.flag(3)) : std::nullopt;
  return record_unique(call, self, true, return_inverse, return_counts);
});

const Native unique_consecutive("unique_consecutive", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const bool return_inverse = call.flag(1);
  const bool return_counts = call.flag(2);
  const bool has_dim = !call[3].isNone();
  return !has_dim && record_unique(call, self, false, return_inverse, return_counts);
});

// Reads the count, unless one of the integers is negative, for which the fallback is to raise.
std::optional<int64_t> count_unless_negative(const Tensor& count, const Tensor& integers) {
  const int64_t found = read_count(count.masked_fill(integers.amin().lt(0), -1));
  return found < 0 ? std::nullopt : std::optional(found);
}

// Beyond this many, the CPU's one loop beats a check and a scatter of single elements.
constexpr int64_t kMostBinned = 1 << 16;

const Native bincount("bincount", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const Tensor& weights = call.tensor(1);
  const int64_t minlength = call.integer(2);
  if (!is_index(self) || self.dim() != 1 || minlength < 0 || (weights.defined() && weights.sizes() != self.sizes()))
    return false;
  if (self.numel() > kMostBinned && may_prefer_fallback()) return false;
  const std::optional<int64_t> bins = count_unless_negative(converted(call.name, self, at::kLong).amax().add(1), self);
  if (!bins) return false;
  const ScalarType dtype = !weights.defined()                    ? at::kLong
                           : weights.scalar_type() == at::kFloat ? at::kFloat
                                                                 : at::kDouble;
  const Tensor counts = filled(call.name, {std::max(*bins, minlength)}, dtype, 0);
  const Lookup lookup = look_up(call.name, counts, 0, self, {});
  Expression e(call.name, self.sizes(), dtype);
  e.scatter(lookup, ReduceOp::Sum, e.load_or(weights, 1));
  e.record();
  return call.returns(counts);
});

const Native repeat_interleave("repeat_interleave.Tensor", [](Call& call) {
  const Tensor& repeats = call.tensor(0);
  const auto output_size = call[1].toOptional<int64_t>();
  if (!is_index(repeats) || repeats.dim() != 1) return false;
  Tensor ends = repeats.cumsum(0);
  const std::optional<int64_t> count = output_size ? output_size : count_unless_negative(ends[-1], repeats);
  if (!count || *count <= 0) return count == 0 && !output_size && call.returns(empty({0}, repeats.scalar_type()));
  if (output_size) {
    ends = ends.add(zero_unless(call.name, repeats.lt(0).any().logical_or(ends[-1].ne(*count)),
                                "repeat_interleave: repeats can not be negative, and must add up to output_size"));
  }
  return call.returns(converted(call.name, segment_numbers(call.name, ends, *count), repeats.scalar_type()));
});

}  // namespace

int64_t read_count(const Tensor& count) try {
  const std::optional<int64_t> ahead = buffer::read_ahead(read_operand(count));
  return ahead ? *ahead : count.item<int64_t>();
} catch (const Error& error) {
  raise(error);
}

std::pair<Tensor, int64_t> mask_of_rows(const Tensor& mask) {
  Tensor rows = mask;
  int64_t width = 1;
  for (; rows.dim() > 0 && rows.size(-1) > 0 && (rows.stride(-1) == 0 || rows.size(-1) == 1); rows = rows.select(-1, 0))
    width *= rows.size(-1);
  return {rows, width};
}

Tensor true_positions(const char* name, const Tensor& mask) {
  if (mask.numel() == 0) return empty({0}, at::kLong);
  const Tensor flags = reshaped(contiguous(name, mask, at::kBool), -1);
  Tensor positions = empty({read_count(flags.sum())}, at::kLong);
  if (positions.numel() == 0) return positions;
  if (engine().supports(Op::Nonzero, DType::Bool)) {
    record(name, {Op::Nonzero}, {flags}, {positions});
    return positions;
  }
  const Tensor places = flags.cumsum(0).mul(flags).sub(1);
  const Lookup lookup = look_up(name, positions, 0, places, {.has_ignored = true, .ignored = -1});
  Expression e(name, flags.sizes(), at::kLong);
  e.scatter(lookup, ReduceOp::None, e.load(iota(name, flags.numel())));
  e.record();
  return positions;
}

Runs find_runs(const char* name, const Tensor& values) {
  const int64_t later = values.numel() - 1;
  const Tensor is_start = filled(name, values.sizes(), at::kBool, true);
  record_copy(name, sliced(is_start, 0, 1, later), sliced(values, 0, 1, later).ne(sliced(values, 0, 0, later)));
  return {true_positions(name, is_start), is_start.cumsum(0).sub(1)};
}

}  // namespace singa::aten
