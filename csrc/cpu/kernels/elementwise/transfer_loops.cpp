// Loops that move tiles between strided memory and registers, and between types.
#include "cpu/kernels/elementwise/loops.h"
#include "cpu/kernels/streaming.h"
#include "graph/math/elements.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using elements::Float;
using elements::with_element;

constexpr int even_lane(int lane) { return 2 * lane; }

template <class E>
SINGA_INLINE void load_row(typename E::Computed* to, const typename E::Stored* from, int64_t stride, int64_t count) {
  if (stride == 1) {
    if constexpr (std::is_same_v<E, Float>) {
      copy_floats(to, from, count);
    } else {
#pragma omp simd
      for (int64_t c = 0; c < count; ++c) to[c] = E::widen(from[c]);
    }
  } else if (stride == 0) {
    std::fill_n(to, count, E::widen(*from));
  } else if (std::is_same_v<E, Float> && stride == 2) {  // a part of complex numbers, or of rotary embedding's pairs
    int64_t c = 0;
    if constexpr (std::is_same_v<E, Float>) {
      for (; c + kWidth < count; c += kWidth)
        store(to + c, shuffle<float, even_lane>(load(from + 2 * c), load(from + 2 * c + kWidth)));
    }
    for (; c < count; ++c) to[c] = E::widen(from[2 * c]);
  } else {
    for (int64_t c = 0; c < count; ++c) to[c] = E::widen(from[c * stride]);
  }
}

template <class E>
void load_tile(void* tile, const char* memory, TileStrides strides, int64_t rows, int64_t columns) {
  auto* to = static_cast<typename E::Computed*>(tile);
  const auto* from = reinterpret_cast<const typename E::Stored*>(memory);
  if (strides.row == strides.column * columns) columns *= std::exchange(rows, 1);
  if constexpr (std::is_same_v<E, Float>) {
    if (strides.row == 1 && strides.column > 1 && rows > 1)
      return transpose(to, columns, from, strides.column, rows, columns);
  }
  for (int64_t r = 0; r < rows; ++r) load_row<E>(to + r * columns, from + r * strides.row, strides.column, columns);
}

template <class E>
void load_rows(void* tile, const char* memory, const int64_t* starts, int64_t stride, int64_t rows, int64_t columns) {
  auto* to = static_cast<typename E::Computed*>(tile);
  const auto* from = reinterpret_cast<const typename E::Stored*>(memory);
  if (columns == 1) {
    for (int64_t r = 0; r < rows; ++r) to[r] = starts[r] < 0 ? 0 : E::widen(from[starts[r]]);
    return;
  }
  for (int64_t r = 0; r < rows; ++r, to += columns) {
    if (starts[r] < 0) {
      std::fill_n(to, columns, 0);
    } else {
      load_row<E>(to, from + starts[r], stride, columns);
    }
  }
}

template <class E>
void store_tile(char* memory, const void* tile, TileStrides strides, int64_t rows, int64_t columns) {
  const auto* from = static_cast<const typename E::Computed*>(tile);
  auto* to = reinterpret_cast<typename E::Stored*>(memory);
  if (strides.row == strides.column * columns) columns *= std::exchange(rows, 1);
  if constexpr (std::is_same_v<E, Float>) {
    if (strides.row == 1 && strides.column > 1 && rows > 1)
      return transpose(to, strides.column, from, columns, columns, rows);
  }
  for (int64_t r = 0; r < rows; ++r, from += columns, to += strides.row) {
    if (strides.column == 1) {
      if constexpr (std::is_same_v<E, Float>) {
        copy_floats(to, from, columns);
      } else {
#pragma omp simd
        for (int64_t c = 0; c < columns; ++c) to[c] = E::narrow(from[c]);
      }
    } else {
      for (int64_t c = 0; c < columns; ++c) to[c * strides.column] = E::narrow(from[c]);
    }
  }
}

template <class T, class E>
void cast(void* out, const void* in, const void*, const void*, const void*, int64_t count, const Prefetches*) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    static_cast<typename E::Computed*>(out)[i] = E::widen(E::narrow(static_cast<const T*>(in)[i]));
  }
}

}  // namespace

void stream_tile(char* memory, const void* tile, TileStrides strides, int64_t rows, int64_t columns) {
  if (strides.row == columns) columns *= std::exchange(rows, 1);
  for (int64_t r = 0; r < rows; ++r)
    stream_floats(reinterpret_cast<float*>(memory) + r * strides.row, static_cast<const float*>(tile) + r * columns,
                  columns);
}

ApplyLoop cast_loop(DType computed, DType to) {
  return with_compute_type(
      computed, [&]<class T>(T) { return with_element(to, []<class E>(E) -> ApplyLoop { return cast<T, E>; }); });
}

LoadLoop load_loop(DType dtype) {
  return with_element(dtype, []<class E>(E) -> LoadLoop { return load_tile<E>; });
}

LoadLoop widening_loop(DType dtype) {
  return elements::with_widened(dtype, []<class E>(E) -> LoadLoop { return load_tile<E>; });
}

RowsLoop rows_loop(DType dtype) {
  return with_element(dtype, []<class E>(E) -> RowsLoop { return load_rows<E>; });
}

StoreLoop store_loop(DType dtype) {
  return with_element(dtype, []<class E>(E) -> StoreLoop { return store_tile<E>; });
}

}  // namespace singa::cpu::SINGA_ISA
