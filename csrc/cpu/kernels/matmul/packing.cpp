// How a product of strided matrices finds and packs its operands.
#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {

template <class T>
void PanelsOf<T>::fill(const MatrixOf<T>& b, int64_t rows, int64_t columns) const {
  if (b.column_stride == 1) {
    // A few rows at a time, so that reads follow rows and writes follow panels.
    constexpr int64_t kTogether = 8;
    const int64_t whole = columns / kPanelOf<T> * kPanelOf<T>;
    const int64_t stride = b.row_stride;
    for (int64_t first = 0; first < rows; first += kTogether) {
      const int64_t count = std::min(kTogether, rows - first);
      for (int64_t n = 0; n < whole; n += kPanelOf<T>) {
        const T* from = b.data + first * stride + n;
        T* to = at(first, n);
        for (int64_t k = 0; k < count; ++k) {
#pragma GCC unroll 4
          for (int i = 0; i < kPanelOf<T>; i += kWidthOf<T>)
            store(to + k * kPanelOf<T> + i, load(from + k * stride + i));
        }
      }
      for (int64_t k = first; whole < columns && k < first + count; ++k)
        put(k, whole, b.data + k * stride + whole, columns - whole);
    }
    return;
  }
  for (int64_t n = 0; n < columns; n += kPanelOf<T>) {
    const int64_t width = std::min(kPanelOf<T>, columns - n);
    const T* from = b.data + n * b.column_stride;
    T* to = at(0, n);
    if (b.row_stride == 1) {
      transpose(to, kPanelOf<T>, from, b.column_stride, rows, width);
      continue;
    }
    for (int64_t k = 0; k < rows; ++k) {
      for (int64_t j = 0; j < width; ++j) to[k * kPanelOf<T> + j] = from[k * b.row_stride + j * b.column_stride];
    }
  }
}

template <class T>
void MatrixProductOf<T>::pack(int64_t item, Range depths, Range columns, T*, PanelsOf<T> panels) const {
  const T* block = b.data + item * b.batch_stride + depths.begin * b.row_stride + columns.begin * b.column_stride;
  panels.fill({block, 0, b.row_stride, b.column_stride}, columns.size());
}

template <class T>
void MatrixProductOf<T>::describe(int64_t item, Range group, int index, Range depths, T* scratch,
                                  StripOf<T>& strip) const {
  constexpr int64_t kPadded = 8;  // a strip's rows in the packed form, which one vector move fills
  constexpr int64_t kLookahead = 16;
  const T* block = a.data + item * a.batch_stride + group.begin * a.row_stride + depths.begin * a.column_stride;
  RunOf<T>& run = strip.runs[0];
  run.first = 0;
  run.length = depths.size();
  strip.run_count = 1;
  if (a.row_stride != 1 || a.column_stride <= kStrip * kStripGroup) {
    for (int r = 0; r < kStrip; ++r) run.rows[r] = block + (index * kStrip + r) * a.row_stride;
    strip.step = a.column_stride;
    if (a.column_stride == 1) strip.ahead = {run.rows[0] + kStrip * a.row_stride, kStrip, a.row_stride, depths.size()};
    return;
  }
  const int64_t strip_size = depths.size() * kPadded + kLineOf<T>;  // so that the strips do not share cache sets
  // A transposed A would touch a new cache line at each step, so the group's strips are packed.
  for (int64_t k = 0; index == 0 && k < depths.size(); ++k) {
    const T* from = block + k * a.column_stride;
    for (int64_t i = 0; i < kStrip * kStripGroup; i += kLineOf<T>)
      prefetch_far(from + kLookahead * a.column_stride + i);
    T* to = scratch + k * kPadded;
    int64_t row = 0;
    for (; row < group.size() && group.begin + row + kPadded <= this->rows; row += kStrip, to += strip_size) {
      std::memcpy(to, from + row, kPadded * sizeof(T));
    }
    for (; row < group.size(); row += kStrip, to += strip_size) {
      for (int64_t r = 0; r < kStrip; ++r) to[r] = row + r < group.size() ? from[row + r] : 0;
    }
  }
  for (int r = 0; r < kStrip; ++r) run.rows[r] = scratch + index * strip_size + r;
  strip.step = kPadded;
  const int64_t share = ceil_div(depths.size(), ceil_div(group.size(), kStrip));
  const T* next = group.end < this->rows ? block + group.size() : block - group.begin + depths.size() * a.column_stride;
  strip.ahead = {next + index * share * a.column_stride, share, a.column_stride, kStrip * kStripGroup};
}

template <class T>
void MatrixProductOf<T>::locate_output(int64_t item, int64_t row, int count, T** pointers) const {
  for (int r = 0; r < count; ++r) pointers[r] = c + item * c_batch_stride + (row + r) * c_row_stride;
}

template struct PanelsOf<float>;
template struct PanelsOf<double>;
template struct MatrixProductOf<float>;
template struct MatrixProductOf<double>;

}  // namespace singa::cpu::SINGA_ISA
