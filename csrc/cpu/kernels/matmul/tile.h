// The micro-kernels of the matrix product. Each holds a tile of C in registers.
#pragma once

#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {

// How many rows of a panel ahead the next is fetched. At one line a row, the processor keeps up by itself.
constexpr int64_t kPanelLookahead = kWidth == 16 ? 8 : 0;

template <class T>
struct TileJob {
  const StripOf<T>& strip;
  const T* panel;
  T* const* c;
  int64_t column;  // of the tile in c's rows and in the bias
  int64_t width;
  const T* bias;
  bool accumulate;
  // A packed B comes from memory. Strip number `share` of `shares` asks for its part of the panel that lies this far
  // on.
  int64_t ahead = 0, share = 0, shares = 0;
};

// How a tile multiplies. Others take 32-bit words of narrower elements, which all other code moves as floats.
struct MultiplyAdd {
  SINGA_INLINE static auto spread(const auto* down) { return broadcast(*down); }
  SINGA_INLINE static auto prepare(auto across) { return across; }
  SINGA_INLINE static auto step(auto down, auto across, auto sum) { return madd(down, across, sum); }
  SINGA_INLINE static auto add(auto a, auto b) { return a + b; }
};

// A tile of R rows by V vectors, the last of which may be `partial`.
template <class T, class Arithmetic, int R, int V, bool partial, bool streams = false>
void multiply_tile(const TileJob<T>& job) {
  Vector<T> sums[R][V];
#pragma GCC unroll 6
  for (int r = 0; r < R; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) sums[r][v] = Vector<T>{};
#pragma GCC unroll 4
    for (int i = 0; i < V * kWidthOf<T>; i += kLineOf<T>) __builtin_prefetch(job.c[r] + job.column + i, 1);
  }
  const int64_t step = job.strip.step;
  for (const RunOf<T>& run : std::span(job.strip.runs, job.strip.run_count)) {
    const T* a[R];
#pragma GCC unroll 6
    for (int r = 0; r < R; ++r) a[r] = run.rows[r];
    const T* b = job.panel + run.first * kPanelOf<T>;
    const T* const end = b + run.length * kPanelOf<T>;
    const int64_t row_share = streams ? ceil_div(kPanelOf<T>, job.shares) : 0;
    const int64_t ahead_step = std::min(row_share, kLineOf<T>);
    const T* ahead = b + job.ahead + job.share * run.length * row_share;
#pragma GCC unroll 4
    for (int64_t k = 0; b != end; b += kPanelOf<T>, k += step, ahead += ahead_step) {
      if (streams) __builtin_prefetch(ahead, 0, 2);
      Vector<T> across[V];
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) across[v] = Arithmetic::prepare(load(b + v * kWidthOf<T>));
#pragma GCC unroll 4
      for (int i = 0; i < V * kWidthOf<T>; i += kLineOf<T>)
        if (kPanelLookahead > 0) __builtin_prefetch(b + kPanelLookahead * kPanelOf<T> + i);
#pragma GCC unroll 6
      for (int r = 0; r < R; ++r) {
        const Vector<T> down = Arithmetic::spread(a[r] + k);
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v) sums[r][v] = Arithmetic::step(down, across[v], sums[r][v]);
      }
    }
  }
  const LanesOf<T> tail(partial ? job.width - (V - 1) * kWidthOf<T> : kWidthOf<T>);
  const int64_t column = job.column;
  const T* const bias = job.bias;
  const bool accumulate = job.accumulate;
#pragma GCC unroll 6
  for (int r = 0; r < R; ++r) {
    T* c = job.c[r] + column;
    if (const T* addend = accumulate ? c : bias ? bias + column : nullptr) {
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v)
        sums[r][v] = Arithmetic::add(sums[r][v],
                                     v < V - 1 ? load(addend + v * kWidthOf<T>) : tail.load(addend + v * kWidthOf<T>));
    }
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v)
      v < V - 1 ? store(c + v * kWidthOf<T>, sums[r][v]) : tail.store(c + v * kWidthOf<T>, sums[r][v]);
  }
}

// The micro-kernels of one arithmetic.
template <class T>
struct TileTable {
  using Tile = void (*)(const TileJob<T>& job);

  Tile whole, streaming;
  std::array<Tile, kStrip * kPanelVectors> partial;  // by rows, and then by vectors
};

template <class T, class Arithmetic>
constexpr TileTable<T> kTileTable = []<size_t... I>(std::index_sequence<I...>) {
  return TileTable<T>{multiply_tile<T, Arithmetic, kStrip, kPanelVectors, false>,
                      multiply_tile<T, Arithmetic, kStrip, kPanelVectors, false, std::is_same_v<T, float>>,
                      {multiply_tile<T, Arithmetic, I / kPanelVectors + 1, I % kPanelVectors + 1, true>...}};
}(std::make_index_sequence<kStrip * kPanelVectors>());

}  // namespace singa::cpu::SINGA_ISA
