// Stores that bypass the caches. An ordinary store first reads its line from memory, which for a result that no cache
// will hold is a third of a copy's traffic.
#pragma once

#include <unistd.h>

#include "cpu/kernels/vec.h"

namespace singa::cpu::SINGA_ISA {

// Whether a new result of this size should be streamed. It has been measured on AMD's processors only.
inline bool is_worth_streaming([[maybe_unused]] int64_t bytes) {
#if defined(__AVX2__) && defined(_SC_LEVEL3_CACHE_SIZE)
  // Beside its inputs and other data, a result of a quarter of the last-level caches is gone before it is read.
  constexpr int64_t kThreadsPerCache = 16, kLeastCache = 32 << 20;
  static const int64_t least = std::max<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), kLeastCache) / 4 *
                               std::max<int64_t>(sysconf(_SC_NPROCESSORS_ONLN) / kThreadsPerCache, 1);
  return bytes >= least && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// `to` is aligned to a vector.
SINGA_INLINE void stream(float* to, Vec v) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, v);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, v);
#else
  store(to, v);
#endif
}

// Stores value(first, lanes) for `count` floats. Only whole cache lines are streamed.
template <class Value>
SINGA_INLINE void stream_vectors(float* to, int64_t count, const Value& value) {
  const auto store_some = [&](int64_t first, int64_t length) __attribute__((always_inline)) {
    for_vectors(length, [&](int64_t i, Lanes lanes)
                            __attribute__((always_inline)) { lanes.store(to + first + i, value(first + i, lanes)); });
  };
  const int64_t gap = -reinterpret_cast<uintptr_t>(to) % kLineBytes, item = sizeof(float);
  const int64_t head = gap % item == 0 ? std::min(count, gap / item) : count;  // a host tensor may lie anywhere
  const int64_t end = count - (count - head) % kLineFloats;
  store_some(0, head);
  for (int64_t i = head; i < end; i += kWidth) stream(to + i, value(i, Lanes(kWidth)));
  store_some(end, count - end);
}

SINGA_INLINE void stream_floats(float* to, const float* from, int64_t count) {
  stream_vectors(to, count,
                 [&](int64_t i, Lanes lanes) __attribute__((always_inline)) { return lanes.load(from + i); });
}

// A job that has streamed ends with this, so that other threads see its stores.
SINGA_INLINE void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace singa::cpu::SINGA_ISA
