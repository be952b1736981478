// Sum, maximum and minimum of contiguous runs. NaN is carried through.
#pragma once

#include "cpu/kernels/vec.h"
#include "graph/math/reduce_ops.h"

namespace singa::cpu::SINGA_ISA {

template <int kDistance>
constexpr int partner_lane(int lane) {
  return lane ^ kDistance;
}

// Halves a vector until `kKept` lanes are left. Each is the reduction of the lanes that are a multiple of kKept away.
template <ReduceOp F, class T, int kKept = 1, int kLeft = kWidthOf<T>>
SINGA_INLINE Vector<T> reduce_lanes(Vector<T> v) {
  if constexpr (kLeft == kKept) {
    return v;
  } else {
    return reduce_lanes<F, T, kKept, kLeft / 2>(combine<F>(v, shuffle<T, partner_lane<kLeft / 2>>(v, v)));
  }
}

// Lane j of the result is the sum of the lanes of sums[j]. Adding them up together takes a third of the shuffles.
template <class T, int N>
SINGA_INLINE Vector<T> sum_each(Vector<T> (&sums)[N]) {
#pragma GCC unroll 2
  for (int half = N / 2; half > 0; half /= 2) {
#pragma GCC unroll 2
    for (int j = 0; j < half; ++j)
      sums[j] = interleave<T, 0>(sums[j], sums[j + half]) + interleave<T, 1>(sums[j], sums[j + half]);
  }
  return reduce_lanes<ReduceOp::Sum, T, N>(sums[0]);
}

template <ReduceOp F, class T>
SINGA_INLINE T reduce_run(const T* values, int64_t count) {
  constexpr int kLanes = kWidthOf<T>;
  if (count < kLanes) {
    T total = identity<F, T>();
    for (int64_t i = 0; i < count; ++i) total = combine<F>(total, values[i]);
    return total;
  }
  const Vector<T> neutral = broadcast(identity<F, T>());
  Vector<T> even = neutral, odd = neutral;  // two chains hide the latency
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even = combine<F>(even, load(values + i));
    odd = combine<F>(odd, load(values + i + kLanes));
  }
  if (i + kLanes <= count) even = combine<F>(even, load(values + std::exchange(i, i + kLanes)));
  if (i < count) {
    // The last vector ends where the run does, so its first lanes have been counted already.
    const LaneInteger<T> counted = kLanes - (count - i);
    odd = combine<F>(odd, lane_numbers<T>() < counted ? neutral : load(values + count - kLanes));
  }
  return reduce_lanes<F, T>(combine<F>(even, odd))[0];
}

}  // namespace singa::cpu::SINGA_ISA
