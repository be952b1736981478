#pragma once

#include "cpu/kernels/vec.h"

namespace singa::cpu::SINGA_ISA {

// Adds contiguous rows of n floats, or their squares, to a row of doubles.
template <bool squares>
void add_rows_wide(double* totals, const float* values, int64_t rows, int64_t n) {
  const auto term = [](double x) { return squares ? x * x : x; };
  for (; rows >= 4; rows -= 4, values += 4 * n) {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i)
      totals[i] += (term(values[i]) + term(values[n + i])) + (term(values[2 * n + i]) + term(values[3 * n + i]));
  }
  for (; rows > 0; --rows, values += n) {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) totals[i] += term(values[i]);
  }
}

}  // namespace singa::cpu::SINGA_ISA
