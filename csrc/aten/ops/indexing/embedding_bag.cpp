// embedding_bag, as a gather of the weight's rows that is scattered by each index's bag. No row per index is stored.
#include <ATen/ops/embedding_backward.h>

#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

using F = Formula;

enum BagMode : int64_t { kSumBags, kMeanBags, kMaxBags };

bool are_bags(const Tensor& indices, const Tensor& offsets, int64_t mode, const Tensor& per_sample_weights,
              ScalarType dtype) {
  if (!c10::isFloatingType(dtype) || !is_index(indices) || !is_index(offsets) || indices.dim() != 1 ||
      offsets.dim() != 1 || mode < kSumBags || mode > kMaxBags)
    return false;
  return !per_sample_weights.defined() || (mode == kSumBags && per_sample_weights.scalar_type() == dtype &&
                                           per_sample_weights.sizes() == indices.sizes());
}

// Checks the offsets, and gives each index's bag. One that lies past the last offset has the number of offsets less
// one.
Tensor bag_numbers(const char* name, const Tensor& offsets, int64_t count) {
  const int64_t later = offsets.numel() - 1;
  const Tensor starts = sliced(offsets, 0, later > 0, std::max<int64_t>(later, 1));
  const Tensor wrong = empty({}, at::kLong);
  Expression e(name, starts.sizes(), at::kLong);
  const Term start = e.load(starts);
  const Term is_misplaced =
      apply(F::Or, apply(F::Gt, start, count), apply(F::Lt, start, e.load(sliced(offsets, 0, 0, starts.numel()))));
  e.reduce(wrong, ReduceOp::Max, apply(F::Or, is_misplaced, e.load(sliced(offsets, 0, 0, 1))));
  e.record();
  const Tensor zero = zero_unless(
      name, wrong, "embedding_bag: the offsets must start at 0, never fall, and not pass the number of indices");
  return later > 0 ? segment_numbers(name, starts.add(zero), count) : zero.expand(count).contiguous();
}

// The bags that the forward pass found, unless it ran on PyTorch's kernel, which may leave them out.
Tensor saved_bag_numbers(const char* name, const Tensor& offset2bag, const Tensor& offsets, int64_t count) {
  return offset2bag.numel() == count ? offset2bag : bag_numbers(name, offsets, count);
}

// A table's rows. The row `ignored` gathers zero, and is not scattered to.
Lookup rows_except(const char* name, const Tensor& table, const Tensor& numbers, int64_t ignored) {
  const Indexing rule{.has_ignored = ignored >= 0, .ignored = ignored, .error = Error::Kind::Runtime};
  return look_up(name, table, 0, along(numbers, 0, 2), rule);
}

// Reduces term(expression) over each bag's indices, into a new table. An index whose bag is `bags` is left out.
Tensor reduce_bags(const char* name, const Tensor& bag_of, IntArrayRef sizes, ScalarType dtype, ReduceOp reduce_op,
                   const c10::Scalar& initial, c10::function_ref<Term(Expression&)> term) {
  const Tensor table = empty(sizes, dtype);
  const Lookup by_bag = rows_except(name, table, bag_of, sizes[0]);
  Expression e(name, {bag_of.numel(), sizes[1]}, dtype);
  const Term value = term(e);
  record_fill(name, table, initial);
  e.scatter(by_bag, reduce_op, value);
  e.record();
  return table;
}

// For each bag and feature, the first index that has the largest value, or `count` in an empty bag. As on the CPU, a
// NaN wins only if it comes first.
Tensor first_largest(const char* name, const Lookup& rows, const Tensor& bag_of, IntArrayRef sizes) {
  const int64_t count = bag_of.numel();
  const ScalarType dtype = computed_as(rows.table.scalar_type());
  const Tensor positions = along(iota(name, count), 0, 2);
  const Tensor firsts = reduce_bags(name, bag_of, {sizes[0], 1}, at::kLong, ReduceOp::Min, count,
                                    [&](Expression& e) { return e.load(positions); });
  const Lookup first_of_bag = rows_except(name, firsts, bag_of, sizes[0]);
  const Tensor is_first = evaluated(name, {count, 1}, at::kLong, [&](Expression& e) {
    return apply(F::Eq, e.gather(first_of_bag), e.load(positions));
  });
  const Tensor keys = evaluated(name, {count, sizes[1]}, dtype, [&](Expression& e) {
    const Term value = e.gather(rows);
    return apply(F::Where, apply(F::Eq, value, value), value, apply(F::Where, e.load(is_first), INFINITY, -INFINITY));
  });
  const Tensor largest =
      reduce_bags(name, bag_of, sizes, dtype, ReduceOp::Max, -INFINITY, [&](Expression& e) { return e.load(keys); });
  const Lookup largest_of_bag = rows_except(name, largest, bag_of, sizes[0]);
  const Tensor wins = evaluated(name, keys.sizes(), dtype,
                                [&](Expression& e) { return apply(F::Eq, e.load(keys), e.gather(largest_of_bag)); });
  return reduce_bags(name, bag_of, sizes, at::kLong, ReduceOp::Min, count,
                     [&](Expression& e) { return apply(F::Where, e.load(wins), e.load(positions), count); });
}

const Native embedding_bag("_embedding_bag _embedding_bag_forward_only", [](Call& call) {
  const Tensor& weight = call.tensor(0);
  const Tensor& indices = call.tensor(1);
  const Tensor& offsets = call.tensor(2);
  const bool scale_grad_by_freq = call.flag(3);
  const int64_t mode = call.integer(4);
  const Tensor& per_sample_weights = call.tensor(6);
  const bool include_last_offset = call.flag(7);
  const int64_t padding_idx = call.integer(8);
  const int64_t count = indices.numel();
  const int64_t bags = offsets.numel() - include_last_offset;
  if (!are_bags(indices, offsets, mode, per_sample_weights, weight.scalar_type()) || weight.dim() != 2 ||
      weight.numel() == 0 || bags == 0 || scale_grad_by_freq)
    return false;
  const ScalarType index_type = c10::promoteTypes(indices.scalar_type(), offsets.scalar_type());
  const at::DimVector sizes{bags, weight.size(1)};
  const Tensor offset2bag = bag_numbers(call.name, offsets, count);
  const Tensor bag_of = padding_idx < 0 ? offset2bag : offset2bag.masked_fill(indices.eq(padding_idx), bags);
  const Tensor bag_size = reduce_bags(call.name, bag_of, {bags, 1}, at::kLong, ReduceOp::Sum, 0,
                                      [](Expression& e) { return e.constant(1); });
  const Lookup rows = rows_except(call.name, weight, indices, -1);
  Tensor out;
  Tensor max_indices = empty({0}, index_type);
  if (mode == kMaxBags) {
    const Tensor winners = first_largest(call.name, rows, bag_of, sizes);
    const Lookup index_of_winner = look_up(call.name, restrided(indices, {count, 1}, {indices.stride(0), 0}), 0,
                                           winners, {.has_ignored = true, .ignored = count});
    max_indices = evaluated(call.name, sizes, index_type, [&](Expression& e) { return e.gather(index_of_winner); });
    const Lookup picked = look_up(call.name, weight, 0, max_indices, {});
    out = evaluated(call.name, sizes, weight.scalar_type(),
                    [&](Expression& e) { return apply(F::Where, e.load(bag_size), e.gather(picked), 0); });
  } else {
    out =
        reduce_bags(call.name, bag_of, sizes, computed_as(weight.scalar_type()), ReduceOp::Sum, 0, [&](Expression& e) {
          return per_sample_weights.defined() ? e.gather(rows) * e.load(along(per_sample_weights, 0, 2))
                                              : e.gather(rows);
        });
    if (mode == kMeanBags) out = out.div(bag_size.clamp_min(1));
  }
  return call.returns(converted(call.name, out, weight.scalar_type()), converted(call.name, offset2bag, index_type),
                      converted(call.name, bag_size, index_type).view(bags), max_indices);
});

Tensor max_bags_backward(const char* name, const Tensor& grad, const Tensor& max_indices, const Tensor& bag_size,
                         int64_t num_weights) {
  const Tensor sums = empty({num_weights, grad.size(1)}, computed_as(grad.scalar_type()));
  const Lookup winners = look_up(name, sums, 0, max_indices, {});
  record_fill(name, sums, 0);
  Expression e(name, grad.sizes(), grad.scalar_type());
  e.scatter(winners, ReduceOp::Sum, apply(F::Where, e.load(along(bag_size, 0, 2)), e.load(grad), 0));
  e.record();
  return converted(name, sums, grad.scalar_type());
}

const Native embedding_bag_backward("_embedding_bag_backward", [](Call& call) {
  const Tensor& grad = call.tensor(0);
  const Tensor& indices = call.tensor(1);
  const Tensor& offsets = call.tensor(2);
  const Tensor& offset2bag = call.tensor(3);
  const Tensor& bag_size = call.tensor(4);
  const Tensor& maximum_indices = call.tensor(5);
  const int64_t num_weights = call.integer(6);
  const bool scale_grad_by_freq = call.flag(7);
  const int64_t mode = call.integer(8);
  const bool sparse = call.flag(9);
  const Tensor& per_sample_weights = call.tensor(10);
  const int64_t padding_idx = call.integer(11);
  if (!are_bags(indices, offsets, mode, per_sample_weights, grad.scalar_type()) || grad.dim() != 2 ||
      grad.numel() == 0 || num_weights <= 0 || scale_grad_by_freq)
    return false;
  const int64_t bags = grad.size(0);
  if (mode != kSumBags && bag_size.sizes() != IntArrayRef(bags)) return false;
  if (mode == kMaxBags) {
    return !sparse && is_index(maximum_indices) && maximum_indices.sizes() == grad.sizes() &&
           call.returns(max_bags_backward(call.name, grad, maximum_indices, bag_size, num_weights));
  }
  const Tensor shares =
      mode == kSumBags ? grad : evaluated(call.name, grad.sizes(), computed_as(grad.scalar_type()), [&](Expression& e) {
        return e.load(grad) / apply(F::Max, e.load(along(bag_size, 0, 2)), 1);
      });
  const Lookup by_bag =
      rows_except(call.name, shares, saved_bag_numbers(call.name, offset2bag, offsets, indices.numel()), bags);
  const Tensor rows = evaluated(call.name, {indices.numel(), grad.size(1)}, grad.scalar_type(), [&](Expression& e) {
    return per_sample_weights.defined() ? e.gather(by_bag) * e.load(along(per_sample_weights, 0, 2)) : e.gather(by_bag);
  });
  return call.returns(at::embedding_backward(rows, indices, num_weights, padding_idx, false, sparse));
});

const Native sample_weights_backward("_embedding_bag_per_sample_weights_backward", [](Call& call) {
  const Tensor& grad = call.tensor(0);
  const Tensor& weight = call.tensor(1);
  const Tensor& indices = call.tensor(2);
  const Tensor& offsets = call.tensor(3);
  const Tensor& offset2bag = call.tensor(4);
  const int64_t mode = call.integer(5);
  const int64_t padding_idx = call.integer(6);
  if (!are_bags(indices, offsets, mode, {}, grad.scalar_type()) || mode != kSumBags || grad.dim() != 2 ||
      weight.dim() != 2 || weight.size(1) != grad.size(1) || weight.dtype() != grad.dtype() || grad.numel() == 0 ||
      weight.numel() == 0)
    return false;
  const Lookup rows = rows_except(call.name, weight, indices, padding_idx);
  const Lookup by_bag =
      rows_except(call.name, grad, saved_bag_numbers(call.name, offset2bag, offsets, indices.numel()), grad.size(0));
  const Tensor out = empty(indices.sizes(), grad.scalar_type());
  Expression e(call.name, {indices.numel(), grad.size(1)}, grad.scalar_type());
  e.reduce(along(out, 0, 2), ReduceOp::Sum, e.gather(rows) * e.gather(by_bag));
  e.record();
  return call.returns(padding_idx < 0 ? out : out.masked_fill_(indices.eq(padding_idx), 0));
});

}  // namespace
}  // namespace singa::aten
