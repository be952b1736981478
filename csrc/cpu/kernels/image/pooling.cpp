// Maximum and average pooling and their gradients, vectorised across the channels.
#include <atomic>

#include "cpu/kernels/conv/correlation.h"
#include "cpu/kernels/streaming.h"
#include "graph/math/pool_window.h"

namespace singa::cpu::SINGA_ISA {
namespace {

std::vector<WindowRange> reaches(const Window& window, int axis, int64_t input, int64_t output) {
  std::vector<WindowRange> result;
  for (int64_t o = 0; o < output; ++o) result.push_back(window_range(window, axis, input, output, o));
  return result;
}

class Pooling {
 public:
  Pooling(const Task& task, const View& large, const View& small)
      : op_(task.op()),
        window_(task.operation.attributes.as<Window>()),
        in_(large),
        out_(small),
        down_(reaches(window_, 0, in_.height, out_.height)),
        across_(reaches(window_, 1, in_.width, out_.width)),
        is_large_(out_.channels % kLineFloats == 0 && is_worth_streaming(3 * small.distinct_bytes())) {}

  void operator()(const Arguments& arguments) const {
    const int threads = threads_for(in_.offset(in_.batch, 0, 0), arguments.threads);
    const float* source = floats(arguments.inputs[0]);
    float* result = floats(arguments.outputs[0]);
    if (op_ == Op::MaxPool || op_ == Op::AvgPool) {
      return parallel(out_.batch * out_.height, threads, [&](int64_t begin, int64_t end, int) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t n = row / out_.height, y = row % out_.height;
          op_ == Op::AvgPool ? average(n, y, source, result)
                             : maximum(n, y, source, result, reinterpret_cast<int64_t*>(arguments.outputs[1]));
        }
      });
    }
    const auto* indices = op_ == Op::MaxPoolGrad ? reinterpret_cast<const int64_t*>(arguments.inputs[1]) : nullptr;
    const int64_t bands =
        std::max(ceil_div(threads, in_.batch), in_.offset(1, 0, 0) * int64_t{sizeof(float)} / cache_budget_bytes());
    // Only a caller's own indices can stray from their windows. One band holds them all.
    if (!gradient(source, indices, result, std::min(bands, in_.height), threads) &&
        !gradient(source, indices, result, 1, threads))
      throw Error(Error::Kind::Index, "an index is out of bounds for the input's height and width");
  }

 private:
  template <class Body>
  SINGA_INLINE void for_window(int64_t y, int64_t x, const Body& body) const {
    for (int64_t i = down_[y].begin; i < down_[y].end; i += down_[y].step) {
      for (int64_t j = across_[x].begin; j < across_[x].end; j += across_[x].step) body(i * in_.width + j);
    }
  }

  float divisor(int64_t y, int64_t x) const {
    return static_cast<float>(window_.divisor ? window_.divisor : down_[y].counted * across_[x].counted);
  }

  // N vectors of channels at once hide the latency of each comparison.
  template <int N>
  SINGA_INLINE void maximum(int64_t y, int64_t x, Lanes lanes, const float* image, float* out, int64_t* indices,
                            bool streams) const {
    const auto put = [&](float* to, Vec v, int count)
                         __attribute__((always_inline)) { streams ? stream(to, v) : Lanes(count).store(to, v); };
    Vec best[N];
    IntVec where[N];
    for (int v = 0; v < N; ++v) {
      best[v] = broadcast(-math::kInfinity);
      where[v] = IntVec{} + static_cast<int32_t>(down_[y].begin * in_.width + across_[x].begin);
    }
    for_window(y, x, [&](int64_t position) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int v = 0; v < N; ++v) {
        const Vec value = lanes.load(image + position * in_.channels + v * kWidth);
        const IntVec better = (value > best[v]) | (value != value);
        best[v] = better ? value : best[v];
        where[v] = better ? IntVec{} + static_cast<int32_t>(position) : where[v];
      }
    });
#pragma GCC unroll 4
    for (int v = 0; v < N; ++v) {
      put(out + v * kWidth, best[v], lanes.count());
      // A position is not negative, so its upper half is zero.
      const Vec positions = reinterpret_cast<Vec>(where[v]);
      float* const words = reinterpret_cast<float*>(indices + v * kWidth);
      put(words, interleave<float, 0>(positions, Vec{}), 2 * lanes.count());
      if (2 * lanes.count() > kWidth)
        put(words + kWidth, interleave<float, 1>(positions, Vec{}), 2 * lanes.count() - kWidth);
    }
  }

  void maximum(int64_t n, int64_t y, const float* in, float* out, int64_t* indices) const {
    constexpr int kTogether = 4;
    const float* image = in + in_.offset(n, 0, 0);
    const bool streams =
        is_large_ && (reinterpret_cast<uintptr_t>(out) | reinterpret_cast<uintptr_t>(indices)) % kLineBytes == 0;
    // The rows that the next row of windows reads, and this one does not.
    const int64_t fresh_rows = std::min(window_.stride[0], in_.height);
    const int64_t fresh = fresh_rows * std::min(window_.stride[1], in_.width) * in_.channels;
    Lookahead next(image + in_.offset(0, down_[y].end, 0), in_.offset(0, fresh_rows, 0));
    for (int64_t x = 0; x < out_.width; ++x) {
      const int64_t at = out_.offset(n, y, x);
      next.advance(fresh);
      int64_t c = 0;
      for (; c + kTogether * kWidth <= in_.channels; c += kTogether * kWidth)
        maximum<kTogether>(y, x, Lanes(kWidth), image + c, out + at + c, indices + at + c, streams);
      for (; c < in_.channels; c += kWidth)
        maximum<1>(y, x, Lanes(in_.channels - c), image + c, out + at + c, indices + at + c, streams);
    }
    if (streams) end_streaming();
  }

  void average(int64_t n, int64_t y, const float* in, float* out) const {
    for (int64_t x = 0; x < out_.width; ++x) {
      for (int64_t c = 0; c < in_.channels; c += kWidth) {
        const Lanes lanes(in_.channels - c);
        Vec sum{};
        for_window(y, x, [&](int64_t position) { sum += lanes.load(in + in_.offset(n, 0, position) + c); });
        lanes.store(out + out_.offset(n, y, x) + c, sum / divisor(y, x));
      }
    }
  }

  // Windows overlap, so a job is a band of the input's rows, and visits each window that reaches it.
  bool gradient(const float* grad, const int64_t* indices, float* result, int64_t bands, int threads) const {
    std::atomic<bool> sound = true;
    const Workspace workspace(in_.channels * sizeof(float), threads);
    parallel(in_.batch * bands, threads, [&](int64_t begin, int64_t end, int part) {
      float* const elsewhere = floats(workspace[part]);
      std::fill_n(elsewhere, in_.channels, 0.f);
      for (int64_t job = begin; job < end; ++job) {
        const int64_t n = job / bands;
        const Range band{split_point(in_.height, bands, job % bands), split_point(in_.height, bands, job % bands + 1)};
        const Range mine{band.begin * in_.width, band.end * in_.width};
        float* image = result + in_.offset(n, 0, 0);
        std::fill(image + mine.begin * in_.channels, image + mine.end * in_.channels, 0.f);
        for (int64_t y = 0; y < out_.height; ++y) {
          if (down_[y].end <= band.begin || down_[y].begin >= band.end) continue;
          const int64_t row = out_.offset(n, y, 0);
          const Range allowed = bands == 1 ? mine : Range{down_[y].begin * in_.width, down_[y].end * in_.width};
          if (!indices) spread(y, mine, grad + row, image);
          if (indices && !route(allowed, mine, grad + row, indices + row, image, elsewhere)) sound = false;
        }
      }
    });
    return sound;
  }

  void spread(int64_t y, Range mine, const float* grad, float* image) const {
    for (int64_t x = 0; x < out_.width; ++x) {
      for (int64_t c = 0; c < in_.channels; c += kWidth) {
        const Lanes lanes(in_.channels - c);
        const Vec share = lanes.load(grad + x * in_.channels + c) / divisor(y, x);
        for_window(y, x, [&](int64_t position) {
          float* to = image + position * in_.channels + c;
          if (mine.contains(position)) lanes.store(to, lanes.load(to) + share);
        });
      }
    }
  }

  // What belongs to another band is added to the pixel `elsewhere`, which spares a branch that cannot be predicted.
  bool route(Range allowed, Range mine, const float* grad, const int64_t* indices, float* image,
             float* elsewhere) const {
    const int64_t channels = in_.channels, count = out_.width * channels;
    int64_t strays = 0;
    for (int64_t i = 0; i < count; ++i) strays |= (indices[i] < allowed.begin) | (indices[i] >= allowed.end);
    if (strays) return false;
    const auto add = [&](const auto& target) {
      for (int64_t at = 0; at < count; at += channels) {
        for (int64_t c = 0; c < channels; ++c) target(indices[at + c])[c] += grad[at + c];
      }
    };
    if (allowed.begin >= mine.begin && allowed.end <= mine.end) {
      add([&](int64_t index) { return image + index * channels; });
    } else {
      add([&](int64_t index) { return std::array{elsewhere, image + index * channels}[mine.contains(index)]; });
    }
    return true;
  }

  Op op_;
  Window window_;
  Image in_, out_;
  std::vector<WindowRange> down_, across_;
  bool is_large_;  // the maxima with their indices
};

}  // namespace

Kernel max_pool_kernel(const Task& task, const InputAliases&) {
  return Pooling(task, task.inputs[0].view, task.outputs[0].view);
}

Kernel avg_pool_kernel(const Task& task, const InputAliases&) {
  return Pooling(task, task.inputs[0].view, task.outputs[0].view);
}

Kernel max_pool_grad_kernel(const Task& task, const InputAliases&) {
  return Pooling(task, task.outputs[0].view, task.inputs[0].view);
}

Kernel avg_pool_grad_kernel(const Task& task, const InputAliases&) {
  return Pooling(task, task.outputs[0].view, task.inputs[0].view);
}

}  // namespace singa::cpu::SINGA_ISA
