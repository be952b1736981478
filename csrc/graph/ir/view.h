#pragma once

#include "graph/ir/dtype.h"
#include "graph/ir/size.h"
#include "graph/support/dims.h"

namespace singa {

// An index map onto a block of memory. Strides and offset count elements and are never negative. Here and in the graph,
// `Int` is Size for the passes, and int64_t for all else.
template <class Int>
struct BasicView {
  DType dtype = DType::U8;
  BasicDims<Int> sizes;
  BasicDims<Int> strides;
  Int offset = 0;
  // A gather or scatter adds an offset of its own at each index, so any element of the block may be meant.
  bool indirect = false;

  size_t rank() const { return sizes.size(); }
  Int numel() const { return product(sizes); }
  Int byte_offset() const { return offset * item_size(dtype); }
  // Just past the last element that it shows. It must show one.
  Int byte_end() const;
  // The bytes of the elements that it shows, counting a broadcast element once.
  Int distinct_bytes() const;
  // No gaps and no element shown twice, in some order of the dimensions.
  bool is_dense() const;
  // Dense, with the last dimension innermost.
  bool is_contiguous() const;
  // Dense, with the channels of an NCHW shape innermost.
  bool is_channels_last() const;
  // It shows every byte of a block of this size, once.
  bool covers(Int bytes) const {
    return either(differ(offset, 0), differ(numel() * item_size(dtype), bytes)) == 0 && is_dense();
  }
  // The same elements at the same indices. The stride of a dimension of size one does not matter.
  bool operator==(const BasicView& other) const;
};

using View = BasicView<int64_t>;

// The dimensions, from the smallest stride to the largest.
template <class Int>
Dims innermost_first(const BasicView<Int>& view);

struct SharedAxis {
  int64_t size;
  Dims strides;  // of each view
};

// The dimensions of views of one shape, innermost first as `lead` has them, and merged wherever every view allows it.
// Unit axes make up the number to `fewest`.
std::vector<SharedAxis> merged_axes(const std::vector<const View*>& views, const View& lead, size_t fewest);

// A dense view at offset zero whose dimensions are laid out in `order`, innermost first.
template <class Int = int64_t>
BasicView<Int> dense_view(DType dtype, const BasicDims<Int>& sizes, const Dims& order);

// The dense view of an NCHW shape with the channels innermost.
template <class Int = int64_t>
BasicView<Int> channels_last(DType dtype, const BasicDims<Int>& sizes) {
  return dense_view(dtype, sizes, {1, 3, 2, 0});
}

}  // namespace singa
