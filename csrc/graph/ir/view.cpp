#include "graph/ir/view.h"

namespace singa {

template <class Int>
Int BasicView<Int>::byte_end() const {
  Int last = offset;
  for (size_t d = 0; d < rank(); ++d) last += (sizes[d] - 1) * strides[d];
  return (last + 1) * item_size(dtype);
}

template <class Int>
Int BasicView<Int>::distinct_bytes() const {
  Int bytes = item_size(dtype);
  for (size_t d = 0; d < rank(); ++d) {
    if (strides[d] != 0) bytes *= sizes[d];
  }
  return bytes;
}

template <class Int>
bool BasicView<Int>::is_dense() const {
  if (indirect) return false;
  Int expected = 1;
  for (int64_t d : innermost_first(*this)) {
    if (sizes[d] == 1) continue;
    if (strides[d] != expected) return false;
    expected *= sizes[d];
  }
  return true;
}

template <class Int>
bool BasicView<Int>::is_contiguous() const {
  Int expected = 1;
  for (size_t d = rank(); d-- > 0; expected *= sizes[d]) {
    if (sizes[d] != 1 && strides[d] != expected) return false;
  }
  return true;
}

template <class Int>
bool BasicView<Int>::is_channels_last() const {
  if (rank() != 4) return false;
  BasicView expected = channels_last(dtype, sizes);
  expected.offset = offset;
  return *this == expected;
}

template <class Int>
bool BasicView<Int>::operator==(const BasicView& other) const {
  if (dtype != other.dtype || indirect != other.indirect || rank() != other.rank()) return false;
  Int differs = differ(offset, other.offset);
  for (size_t d = 0; d < rank(); ++d) {
    differs = either(differs, differ(sizes[d], other.sizes[d]));
    differs = either(differs, differ(strides[d], other.strides[d]) * differ(sizes[d], 1));
  }
  return differs == 0;
}

template <class Int>
Dims innermost_first(const BasicView<Int>& view) {
  Dims order;
  for (size_t d = view.rank(); d-- > 0;) {
    order.push_back(d);
    for (size_t i = order.size() - 1; i > 0 && view.strides[order[i]] < view.strides[order[i - 1]]; --i) {
      std::swap(order[i], order[i - 1]);
    }
  }
  return order;
}

std::vector<SharedAxis> merged_axes(const std::vector<const View*>& views, const View& lead, size_t fewest) {
  Dims order = innermost_first(lead);
  std::stable_partition(order.begin(), order.end(), [&](int64_t d) { return lead.strides[d] != 0; });
  std::vector<SharedAxis> axes;
  axes.reserve(order.size() + fewest);
  for (int64_t d : order) {
    if (lead.sizes[d] == 1) continue;
    SharedAxis axis{lead.sizes[d], {}};
    bool continues = !axes.empty();
    for (size_t i = 0; i < views.size(); ++i) {
      axis.strides.push_back(views[i]->strides[d]);
      continues = continues && axis.strides[i] == axes.back().strides[i] * axes.back().size;
    }
    if (continues) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(std::move(axis));
    }
  }
  while (axes.size() < fewest) axes.push_back({1, Dims(views.size())});
  return axes;
}

template <class Int>
BasicView<Int> dense_view(DType dtype, const BasicDims<Int>& sizes, const Dims& order) {
  BasicView<Int> view{dtype, sizes, BasicDims<Int>(sizes.size()), 0};
  Int stride = 1;
  for (int64_t d : order) {
    view.strides[d] = stride;
    stride *= sizes[d];
  }
  return view;
}

#define SINGA_INSTANTIATE(Int)                          \
  template struct BasicView<Int>;                       \
  template Dims innermost_first(const BasicView<Int>&); \
  template BasicView<Int> dense_view(DType, const BasicDims<Int>&, const Dims&);
SINGA_INSTANTIATE(int64_t)
SINGA_INSTANTIATE(Size)
#undef SINGA_INSTANTIATE

}  // namespace singa
