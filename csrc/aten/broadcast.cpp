// A TensorIterator is slow to build, so one is used only for the calls that raise, resize or have no elements.
#include "aten/broadcast.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>

#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

Tensor output_of_iterator(const TensorRefs& inputs, ScalarType dtype, const Tensor& given) {
  // It is never read, and so gets no memory.
  static const Tensor& number = never_destroyed<Tensor>(empty({}, at::kFloat));
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).declare_static_dtype_and_device(dtype, the_device).add_output(given);
  for (const Tensor& input : inputs) config.add_const_input(input.defined() ? input : number);
  return config.build().output();
}

// Broadcasts `sizes` with each input's. Returns false if they do not match, or if an input has no elements.
bool broadcast(const TensorRefs& inputs, at::DimVector& sizes) {
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const IntArrayRef own = input.sizes();
    if (own.size() > sizes.size()) sizes.insert(sizes.begin(), own.size() - sizes.size(), 1);
    int64_t* size = sizes.end() - own.size();
    for (int64_t wanted : own) {
      if (*size == 1) *size = wanted;
      if (wanted == 0 || (*size++ != wanted && wanted != 1)) return false;
    }
  }
  return true;
}

// Zero where the input is broadcast.
int64_t stride_along(const Tensor& input, IntArrayRef sizes, int64_t dim) {
  const int64_t own = input.defined() ? dim + input.dim() - std::ssize(sizes) : -1;
  return own >= 0 && input.sizes()[own] == sizes[dim] ? input.strides()[own] : 0;
}

// Whether the dimension `inner` should lie inside `outer` in memory. The first input that has a preference decides.
std::optional<bool> lies_inside(const TensorRefs& inputs, IntArrayRef sizes, int64_t inner, int64_t outer) {
  for (const Tensor& input : inputs) {
    const int64_t inner_stride = stride_along(input, sizes, inner);
    const int64_t outer_stride = stride_along(input, sizes, outer);
    if (inner_stride == 0 || outer_stride == 0) continue;
    if (inner_stride != outer_stride) return inner_stride < outer_stride;
    if (sizes[inner] > sizes[outer]) return false;
  }
  return {};
}

// Dense strides in the inputs' order of dimensions. Preferences are not transitive, so this must be the same insertion
// sort as eager's, which passes over a pair that has none.
at::DimVector strides_beside(const TensorRefs& inputs, IntArrayRef sizes) {
  at::DimVector order;  // innermost first
  for (int64_t d = sizes.size(); d-- > 0;) {
    size_t place = order.size();
    order.push_back(d);
    for (size_t before = place; before-- > 0;) {
      const std::optional<bool> in_order = lies_inside(inputs, sizes, order[before], d);
      if (!in_order) continue;
      if (*in_order) break;
      std::swap(order[before], order[place]);
      place = before;
    }
  }
  at::DimVector strides(sizes.size());
  int64_t stride = 1;
  for (int64_t d : order) {
    strides[d] = stride;
    stride *= sizes[d];
  }
  return strides;
}

// Eager takes the layout that tensors of one shape share, whatever the strides of their dimensions of size one.
// Undefined if they share none, or if there is a number among them.
Tensor empty_in_shared_layout(const TensorRefs& inputs, ScalarType dtype) {
  const Tensor& first = *inputs.begin();
  const auto all = [&](const auto& holds) { return std::ranges::all_of(inputs, holds); };
  if (!all([&](const Tensor& input) { return input.defined() && input.sizes() == first.sizes(); })) return {};
  for (const at::MemoryFormat format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    if (all([&](const Tensor& input) { return input.is_contiguous(format); }))
      return empty(first.sizes(), dtype, format);
  }
  const bool same_strides = all([&](const Tensor& input) { return input.strides() == first.strides(); });
  return same_strides && first.is_non_overlapping_and_dense() ? empty_like(first, dtype) : Tensor();
}

}  // namespace

Tensor empty_beside(const TensorRefs& inputs, ScalarType dtype) {
  if (Tensor result = empty_in_shared_layout(inputs, dtype); result.defined()) return result;
  at::DimVector sizes;
  if (!broadcast(inputs, sizes)) return output_of_iterator(inputs, dtype, {});
  return sizes.size() <= 1 ? empty(sizes, dtype) : empty_strided(sizes, strides_beside(inputs, sizes), dtype);
}

void prepare_output(const TensorRefs& inputs, const Tensor& out) {
  at::DimVector sizes;
  if (!broadcast(inputs, sizes) || out.sizes() != IntArrayRef(sizes)) {
    output_of_iterator(inputs, out.scalar_type(), out);
    return;
  }
  at::assert_no_internal_overlap(out);
  for (const Tensor& input : inputs) {
    if (input.defined()) at::assert_no_partial_overlap(out, input);
  }
}

}  // namespace singa::aten
