// The precompiled vector loops from which a program's instructions are made. A register is a
// contiguous tile of rows by columns, of a compute type.
#pragma once

#include "cpu/kernels/vec.h"
#include "cpu/tiling.h"

namespace singa::cpu::SINGA_ISA {

// Memory that a loop over floats asks for as it goes: `pace` bytes for each cache line of its own.
struct Prefetch {
  const char* data;
  int64_t pace;
};
using Prefetches = std::array<Prefetch, 2>;

using ApplyLoop = void (*)(void* out, const void* a, const void* b, const void* c, const void* d, int64_t count,
                           const Prefetches* prefetches);
using LoadLoop = void (*)(void* tile, const char* memory, TileStrides strides, int64_t rows, int64_t columns);
// Rows that start at these elements; -1 stands for zeros.
using RowsLoop = void (*)(void* tile, const char* memory, const int64_t* starts, int64_t stride, int64_t rows,
                          int64_t columns);
using StoreLoop = void (*)(char* memory, const void* tile, TileStrides strides, int64_t rows, int64_t columns);

ApplyLoop formula_loop(Formula formula, DType computed);
// From a compute type to a valid value of `to`, held as compute_type(to).
ApplyLoop cast_loop(DType computed, DType to);
LoadLoop load_loop(DType dtype);
// Loads bytes as floats too.
LoadLoop widening_loop(DType dtype);
RowsLoop rows_loop(DType dtype);
StoreLoop store_loop(DType dtype);
// For floats whose columns are contiguous; see streaming.h.
void stream_tile(char* memory, const void* tile, TileStrides strides, int64_t rows, int64_t columns);

// Asks for scattered contiguous rows all at once, so that their misses overlap.
inline void prefetch_rows(const char* memory, const int64_t* starts, int64_t item, int64_t rows, int64_t columns) {
  constexpr int64_t kMostBytes = 512;  // the processor follows a longer row by itself
  const int64_t bytes = std::min(columns * item, kMostBytes);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = 0; i < bytes; i += kLineBytes) prefetch_far(memory + starts[r] * item + i);
  }
}

// Calls body with a value of the compute type's C++ type.
template <class Body>
auto with_compute_type(DType computed, const Body& body) {
  return computed == DType::F32 ? body(float{}) : computed == DType::F64 ? body(double{}) : body(int64_t{});
}

}  // namespace singa::cpu::SINGA_ISA
