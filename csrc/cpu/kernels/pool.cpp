// Maximum and average pooling and their gradients, vectorised across the channels.
#include <atomic>

#include "cpu/kernels/correlation.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// The input positions along one axis that one output covers.
struct Reach {
  int64_t begin, end, step;
  int64_t counted;  // its factor in an average's divisor
};

std::vector<Reach> reaches(const Window& window, int axis, int64_t input, int64_t output) {
  std::vector<Reach> result;
  for (int64_t o = 0; o < output; ++o) {
    if (window.kernel[axis] == 0) {
      const int64_t begin = o * input / output, end = ceil_div((o + 1) * input, output);
      result.push_back({begin, end, 1, end - begin});
      continue;
    }
    const int64_t step = window.dilation[axis], start = o * window.stride[axis] - window.padding[axis];
    const int64_t stop = start + (window.kernel[axis] - 1) * step + 1;
    const int64_t begin = start < 0 ? start + round_up(-start, step) : start, end = std::min(stop, input);
    result.push_back(
        {begin, end, step, window.count_padding ? std::min(stop, input + window.padding[axis]) - start : end - begin});
  }
  return result;
}

class Pooling {
 public:
  Pooling(const Task& task, const View& large, const View& small)
      : op_(task.op()),
        window_(task.operation.attributes_as<Window>()),
        in_(large),
        out_(small),
        down_(reaches(window_, 0, in_.height, out_.height)),
        across_(reaches(window_, 1, in_.width, out_.width)) {}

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
    // Windows overlap, so threads take whole images, or ranges of channels when there are few.
    const int64_t cuts = std::min(ceil_div(threads, in_.batch), ceil_div(in_.channels, kWidth));
    std::atomic<bool> bad_index = false;
    parallel(in_.batch * cuts, threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t job = begin; job < end; ++job) {
        const int64_t n = job / cuts;
        const Range channels{split_point(in_.channels, cuts, job % cuts),
                             split_point(in_.channels, cuts, job % cuts + 1)};
        float* image = result + in_.offset(n, 0, 0);
        const int64_t pieces = cuts == 1 ? 1 : in_.height * in_.width;
        for (int64_t p = 0; p < pieces; ++p)
          std::fill_n(image + p * in_.channels + channels.begin, cuts == 1 ? in_.offset(1, 0, 0) : channels.size(),
                      0.f);
        if (op_ == Op::AvgPoolGrad) {
          spread(n, channels, source, result);
        } else if (!route(n, channels, source, reinterpret_cast<const int64_t*>(arguments.inputs[1]), image)) {
          bad_index = true;
        }
      }
    });
    if (bad_index) throw Error(Error::Kind::Index, "an index is out of bounds for the input's height and width");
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

  void maximum(int64_t n, int64_t y, const float* in, float* out, int64_t* indices) const {
    for (int64_t x = 0; x < out_.width; ++x) {
      for (int64_t c = 0; c < in_.channels; c += kWidth) {
        const Lanes lanes(in_.channels - c);
        const float* image = in + in_.offset(n, 0, 0) + c;
        Vec best = broadcast(-math::kInfinity);
        IntVec where = IntVec{} + static_cast<int32_t>(down_[y].begin * in_.width + across_[x].begin);
        for_window(y, x, [&](int64_t position) {
          const Vec value = lanes.load(image + position * in_.channels);
          const IntVec better = (value > best) | (value != value);
          best = better ? value : best;
          where = better ? IntVec{} + static_cast<int32_t>(position) : where;
        });
        lanes.store(out + out_.offset(n, y, x) + c, best);
        int64_t* to = indices + out_.offset(n, y, x) + c;
        if (lanes.count() == kWidth) {
          for (int l = 0; l < kWidth; ++l) to[l] = where[l];
        } else {
          for (int l = 0; l < lanes.count(); ++l) to[l] = where[l];
        }
      }
    }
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

  void spread(int64_t n, Range channels, const float* grad, float* result) const {
    for (int64_t y = 0; y < out_.height; ++y) {
      for (int64_t x = 0; x < out_.width; ++x) {
        for (int64_t c = channels.begin; c < channels.end; c += kWidth) {
          const Lanes lanes(channels.end - c);
          const Vec share = lanes.load(grad + out_.offset(n, y, x) + c) / divisor(y, x);
          for_window(y, x, [&](int64_t position) {
            float* to = result + in_.offset(n, 0, position) + c;
            lanes.store(to, lanes.load(to) + share);
          });
        }
      }
    }
  }

  bool route(int64_t n, Range channels, const float* grad, const int64_t* indices, float* image) const {
    const uint64_t area = in_.height * in_.width;
    const int64_t stride = in_.channels;
    for (int64_t at = out_.offset(n, 0, 0); at < out_.offset(n + 1, 0, 0); at += stride) {
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        if (static_cast<uint64_t>(indices[at + c]) >= area) return false;
        image[indices[at + c] * stride + c] += grad[at + c];
      }
    }
    return true;
  }

  Op op_;
  Window window_;
  Image in_, out_;
  std::vector<Reach> down_, across_;
};

}  // namespace

Kernel pool_kernel(const Task& task) {
  const View &from = task.inputs[0].view, &to = task.outputs[0].view;
  return task.op() == Op::MaxPool || task.op() == Op::AvgPool ? Pooling(task, from, to) : Pooling(task, to, from);
}

}  // namespace singa::cpu::SINGA_ISA
