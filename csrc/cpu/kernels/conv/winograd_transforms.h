// Winograd's method for 3 x 3 convolutions of stride one (Lavin and Gray, 2016). A tile of the output and the patch of
// the input under it are transformed to a square of points, at each of which there is one product over the channels.
#pragma once

#include "cpu/kernels/conv/correlation.h"

namespace singa::cpu::SINGA_ISA {

// One dimension of a transform's argument or result.
using Line = std::array<Vec, 6>;

// F(2 x 2, 3 x 3) takes 16 products where the direct form takes 36. Its coefficients are 1 and 1/2, so it rounds no
// worse, and a pixel reaches only the results whose window holds it.
struct SmallTiles {
  static constexpr int kTile = 2, kPatch = 4;

  SINGA_INLINE static Line from_patch(Line d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
  SINGA_INLINE static Line from_filter(Line g) {
    return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
  }
  SINGA_INLINE static Line to_tile(Line m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
  // The transposes of the last two.
  SINGA_INLINE static Line to_filter(Line m) {
    return {m[0] + (m[1] + m[2]) * 0.5f, (m[1] - m[2]) * 0.5f, m[3] + (m[1] + m[2]) * 0.5f};
  }
  SINGA_INLINE static Line from_tile(Line y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }
};

// F(4 x 4, 3 x 3) takes 36 where the direct form takes 144. Its points are 0, a, -a, b, -b and infinity. With these a
// and b it rounds less than twice as much as the direct form. Each pixel of a patch reaches the rounding of all results
// of its tile.
struct LargeTiles {
  static constexpr int kTile = 4, kPatch = 6;
  static constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
  // The reciprocal of the product of a point's distances from the others.
  static constexpr float kAtZero = 1 / (kAA * kBB), kAtA = 1 / (2 * kAA * (kAA - kBB)),
                         kAtB = 1 / (2 * kBB * (kBB - kAA));

  SINGA_INLINE static Vec plus(Vec sum, float factor, Vec term) { return madd(broadcast(factor), term, sum); }

  SINGA_INLINE static Line from_patch(Line d) {
    const Vec even_a = plus(d[4], -kBB, d[2]), odd_a = plus(d[3], -kBB, d[1]);
    const Vec even_b = plus(d[4], -kAA, d[2]), odd_b = plus(d[3], -kAA, d[1]);
    return {plus(even_a, -kAA, plus(d[2], -kBB, d[0])),
            plus(even_a, kA, odd_a),
            plus(even_a, -kA, odd_a),
            plus(even_b, kB, odd_b),
            plus(even_b, -kB, odd_b),
            plus(plus(d[5], -kBB, d[3]), -kAA, odd_a)};
  }
  SINGA_INLINE static Line from_filter(Line g) {
    const Vec even_a = plus(g[0], kAA, g[2]), even_b = plus(g[0], kBB, g[2]);
    return {g[0], plus(even_a, kA, g[1]), plus(even_a, -kA, g[1]), plus(even_b, kB, g[1]), plus(even_b, -kB, g[1]),
            g[2]};
  }
  SINGA_INLINE static Line to_tile(Line m) {
    const Vec even_a = (m[1] + m[2]) * kAtA, odd_a = (m[1] - m[2]) * (kAtA * kA);
    const Vec even_b = (m[3] + m[4]) * kAtB, odd_b = (m[3] - m[4]) * (kAtB * kB);
    return {plus(even_a + even_b, kAtZero, m[0]), odd_a + odd_b, plus(even_a * kAA, kBB, even_b),
            plus(plus(m[5], kAA, odd_a), kBB, odd_b)};
  }
};

// Applies `step` along both dimensions of a square of side `kIn`, and gives one of side `kOut`.
template <int kIn, int kOut, Line (*step)(Line), class Get, class Put>
SINGA_INLINE void transform(const Get& get, const Put& put) {
  Line columns[kIn];
#pragma GCC unroll 6
  for (int j = 0; j < kIn; ++j) {
    Line column{};
#pragma GCC unroll 6
    for (int i = 0; i < kIn; ++i) column[i] = get(i, j);
    columns[j] = step(column);
  }
#pragma GCC unroll 6
  for (int i = 0; i < kOut; ++i) {
    Line row{};
#pragma GCC unroll 6
    for (int j = 0; j < kIn; ++j) row[j] = columns[j][i];
    row = step(row);
#pragma GCC unroll 6
    for (int j = 0; j < kOut; ++j) put(i, j, row[j]);
  }
}

// The pixels of a square of an image, with `zeros` for those beyond it.
template <int kSide>
struct Square {
  Square(const Image& image, const float* data, int64_t n, int64_t y, int64_t x, const float* zeros) {
    const float* const first = data + image.offset(n, y, x);
    const int64_t line = image.offset(0, 1, 0);
    for (int i = 0; i < kSide; ++i) {
      for (int j = 0; j < kSide; ++j)
        pixels[i][j] = image.contains(y + i, x + j) ? first + i * line + j * image.channels : zeros;
    }
  }

  const float* pixels[kSide][kSide];
};

inline bool is_finite(Vec zero_times_values) {
  bool finite = true;
  for (int l = 0; l < kWidth; ++l) finite &= zero_times_values[l] == 0;
  return finite;
}

// Whether it is a 3 x 3 convolution of stride one, with enough channels to repay the transforms.
inline bool has_winograd_form(const Correlation& c, int64_t least_channels) {
  return !c.direct && c.groups == 1 && c.tap_count() == 9 && c.most_dy - c.least_dy == 2 &&
         c.most_dx - c.least_dx == 2 && c.step_y * c.step_x * c.out_step_y * c.out_step_x == 1 &&
         std::min(c.channels, c.filters) >= least_channels && std::min(c.height, c.width) >= 4;
}

}  // namespace singa::cpu::SINGA_ISA
