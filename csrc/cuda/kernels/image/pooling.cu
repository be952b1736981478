// Maximum and average pooling. A thread takes one window, or one piece of a large one. A thread of a gradient takes
// one pixel of the large image and visits the windows that cover it, so nothing is atomic.
#include "cuda/kernels/image/pooling.h"
#include "cuda/kernels/pixels.h"
#include "graph/math/pool_window.h"

namespace singa::cuda::pool {

struct Area {
  SINGA_DEVICE Area(const Parameters& p, int64_t y, int64_t x)
      : down(window_range(p.window, 0, p.large.height, p.small.height, y)),
        across(window_range(p.window, 1, p.large.width, p.small.width, x)),
        divisor(static_cast<float>(p.window.divisor ? p.window.divisor : down.counted * across.counted)) {}

  WindowRange down, across;
  float divisor;
};

SINGA_DEVICE int64_t positions(const WindowRange& reach) {
  const int64_t span = math::max<int64_t>(0, reach.end - reach.begin);
  return reach.step == 1 ? span : (span + reach.step - 1) / reach.step;
}

// Calls body(position in the image) for one piece of the window, in the order of the rows.
template <class Body>
SINGA_DEVICE void for_piece(const Parameters& p, const Area& area, int64_t piece, const Body& body) {
  const int64_t columns = positions(area.across);
  int64_t count = positions(area.down) * columns, row = 0, column = 0;
  if (p.pieces > 1 && count > 0) {
    row = count * piece / p.pieces;
    count = count * (piece + 1) / p.pieces - row;
    column = take_digit(row, columns);
  }
  for (int64_t i = 0; i < count; ++i) {
    body((area.down.begin + row * area.down.step) * p.large.width + area.across.begin + column * area.across.step);
    if (++column == columns) {
      column = 0;
      ++row;
    }
  }
}

// The first of equal values wins, and the last NaN, as on the CPU.
SINGA_DEVICE bool beats(float value, float best) { return value > best || value != value; }

template <int N>
SINGA_DEVICE void pool_pieces(const Parameters& p) {
  using Floats = Pack<float, N>;
  const bool whole = p.pieces == 1;
  for_each_pack<N>(Image{p.pieces * p.small.batch, p.small.channels, p.small.height, p.small.width}, [&](Spot at) {
    int64_t piece = whole ? 0 : at.n;
    const int64_t n = whole ? at.n : take_digit(piece, p.small.batch);
    const Area area(p, at.y, at.x);
    const float* const image = p.source + p.large.offset(n, 0, 0) + at.channel;
    float* const result = (whole ? p.result : p.piece_values) + at.offset;
    if (!p.indices) {
      Pack<double, N> sum{};
      for_piece(p, area, piece, [&](int64_t position) {
        const Floats value = Floats::load(image + position * p.large.channels);
        sum = Pack<double, N>::of([&](int c) { return sum[c] + value[c]; });
      });
      return Floats::of([&](int c) { return static_cast<float>(sum[c]) / area.divisor; }).store(result);
    }
    Floats best = Floats::of([](int) { return -math::kInfinity; });
    auto where = Pack<int64_t, N>::of([&](int) { return area.down.begin * p.large.width + area.across.begin; });
    for_piece(p, area, piece, [&](int64_t position) {
      const Floats value = Floats::load(image + position * p.large.channels);
      SINGA_UNROLL
      for (int c = 0; c < N; ++c) {
        if (beats(value[c], best[c])) {
          best[c] = value[c];
          where[c] = position;
        }
      }
    });
    best.store(result);
    where.store((whole ? p.indices : p.piece_indices) + at.offset);
  });
}

SINGA_KERNEL(pool_windows, Parameters) {
  with_pack(p.pack, [&]<int N>() { pool_pieces<N>(p); });
}

SINGA_KERNEL(join_pool_pieces, Parameters) {
  const int64_t count = p.small.numel();
  for_each_item(count, [&](int64_t item) {
    double sum = 0;
    float best = -math::kInfinity;
    int64_t winner = item;
    for (int64_t piece = 0; piece < p.pieces; ++piece) {
      const float value = p.piece_values[piece * count + item];
      sum += value;
      if (beats(value, best)) {
        best = value;
        winner = piece * count + item;
      }
    }
    p.result[item] = p.indices ? best : static_cast<float>(sum);
    if (p.indices) p.indices[item] = p.piece_indices[winner];
  });
}

struct Windows {
  int64_t begin, end;
};

// Those whose reach along the axis begins at or before this position, and ends after it.
SINGA_DEVICE Windows covering(const Window& window, int axis, int64_t large, int64_t small, int64_t position) {
  if (window.kernel[axis] == 0) return {position * small / large, ((position + 1) * small + large - 1) / large};
  const int64_t padded = position + window.padding[axis];
  const int64_t stride = window.stride[axis];
  const int64_t span = (window.kernel[axis] - 1) * window.dilation[axis] + 1;
  return {padded < span ? 0 : (padded - span) / stride + 1, math::min(small, padded / stride + 1)};
}

template <int N>
SINGA_DEVICE void gather_gradient(const Parameters& p) {
  using Floats = Pack<float, N>;
  for_each_pack<N>(p.large, [&](Spot at) {
    const Windows down = covering(p.window, 0, p.large.height, p.small.height, at.y);
    const Windows across = covering(p.window, 1, p.large.width, p.small.width, at.x);
    const int64_t position = at.y * p.large.width + at.x;
    Floats sum{};
    for (int64_t y = down.begin; y < down.end; ++y) {
      SINGA_NO_UNROLL
      for (int64_t x = across.begin; x < across.end; ++x) {
        const int64_t from = p.small.offset(at.n, y, x) + at.channel;
        const Floats grad = Floats::load(p.source + from);
        if (p.indices) {
          const auto where = Pack<int64_t, N>::load(p.indices + from);
          sum = Floats::of([&](int c) { return where[c] == position ? sum[c] + grad[c] : sum[c]; });
        } else {
          const float divisor = Area(p, y, x).divisor;
          sum = Floats::of([&](int c) { return sum[c] + grad[c] / divisor; });
        }
      }
    }
    sum.store(p.result + at.offset);
  });
}

SINGA_KERNEL(pool_gradient, Parameters) {
  if (p.indices && block_index() == 0 && thread_index() == 0) p.check.status->has_strays = 0;
  with_pack(p.pack, [&]<int N>() { gather_gradient<N>(p); });
}

template <int N>
SINGA_DEVICE void check_indices(const Parameters& p) {
  bool leaves_image = false;
  for_each_pack<N>(p.small, [&](Spot at) {
    const Area area(p, at.y, at.x);
    const auto where = Pack<int64_t, N>::load(p.indices + at.offset);
    SINGA_UNROLL
    for (int c = 0; c < N; ++c) {
      int64_t y = where[c];
      leaves_image |= y < 0 || y >= p.large.height * p.large.width;
      const int64_t x = take_digit(y, p.large.width);
      if (y < area.down.begin || y >= area.down.end || x < area.across.begin || x >= area.across.end)
        p.check.status->has_strays = 1;
    }
  });
  if (leaves_image) report_wrong_index(p.check, 0);
}

SINGA_KERNEL(check_pool_indices, Parameters) {
  with_pack(p.pack, [&]<int N>() { check_indices<N>(p); });
}

// Only a caller's own indices can stray from their windows. The gradient is then made again, and a thread takes a
// whole channel of one image.
SINGA_KERNEL(route_stray_gradient, Parameters) {
  if (!p.check.status->has_strays || (p.check.status->failed >> p.check.number & 1)) return;
  const int64_t channels = p.large.channels;
  for_each_item(p.large.batch * channels, [&](int64_t n) {
    const int64_t channel = take_digit(n, channels);
    const int64_t first = p.small.offset(n, 0, 0) + channel;
    float* const plane = p.result + p.large.offset(n, 0, 0) + channel;
    for (int64_t i = 0; i < p.large.height * p.large.width; ++i) plane[i * channels] = 0;
    for (int64_t i = 0; i < p.small.height * p.small.width; ++i)
      plane[p.indices[first + i * channels] * channels] += p.source[first + i * channels];
  });
}

}  // namespace singa::cuda::pool
