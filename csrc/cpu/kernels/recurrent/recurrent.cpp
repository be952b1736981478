// An LSTM or a GRU over a whole packed sequence, and its gradients. The weight is packed once. At each
// step a job takes a block of hidden units, with all their gates, so a thread keeps its part of the weight in cache.
#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Multiply-adds of one step below which a second thread does not pay.
constexpr int64_t kStepGrain = 1 << 15;

class Sequence {
 public:
  explicit Sequence(const Task& task)
      : rule_(task.operation.attributes.as<Recurrence>()),
        backward_(task.op() == Op::RecurrentGrad),
        saves_for_backward_(std::ssize(task.outputs) > 2 + rule_.is_lstm),
        batch_(task.inputs[2].view.sizes[0]),
        units_(task.inputs[2].view.sizes[1]),
        width_(rule_.gates() * units_),
        blocks_(ceil_div(units_, kPanel)) {
    int64_t row = 0;
    for (int64_t size : rule_.batch_sizes) {
      steps_.push_back({row, row + size});
      row += size;
    }
    if (rule_.reversed != backward_) std::ranges::reverse(steps_);
  }

  void operator()(const Arguments& arguments) const {
    const Scratch packed(blocks_ * width_ * kPanel * sizeof(float));
    pack(floats(arguments.inputs[1]), floats(packed.data()), arguments.threads);
    for (int64_t part = 0; part < 1 + rule_.is_lstm; ++part)
      copy_floats(floats(arguments.outputs[1 + part]), floats(arguments.inputs[2 + part]), batch_ * units_);
    Range before{0, 0};
    const auto run = [&](Range step) {
      const int64_t rows = backward_ ? std::max(step.size(), before.size()) : step.size();
      const int64_t strips = ceil_div(rows, kStrip);
      const int threads = threads_for(std::max<int64_t>(rows, kStrip) * units_ * width_, arguments.threads, kStepGrain);
      parallel(blocks_ * strips, threads, [&](int64_t begin, int64_t end, int) {
        for (int64_t job = begin; job < end; ++job) {
          const int64_t block = job / strips, first = job % strips * kStrip;
          const Job mine{arguments,
                         floats(packed.data()) + block * width_ * kPanel,
                         block * kPanel,
                         std::min(kPanel, units_ - block * kPanel),
                         {first, std::min(rows, first + kStrip)}};
          backward_ ? step_back(mine, step, before) : step_forward(mine, step, before);
        }
      });
      before = step;
    };
    std::ranges::for_each(steps_, run);
    if (backward_) run({0, 0});  // for the first state
  }

 private:
  struct Job {
    float* input(int i) const { return floats(arguments.inputs[i]); }
    float* output(int i) const { return floats(arguments.outputs[i]); }

    const Arguments& arguments;
    float* weight;
    int64_t unit, count;
    Range members;  // of the batch
  };

  // Forward, a block has a panel for each gate. Backward, it has one panel, as deep as all the gates.
  void pack(const float* weight, float* packed, int threads) const {
    parallel(blocks_, threads_for(width_ * units_, threads), [&](int64_t begin, int64_t end, int) {
      for (int64_t block = begin; block < end; ++block) {
        const int64_t unit = block * kPanel;
        const int64_t count = std::min(kPanel, units_ - unit);
        float* to = packed + block * width_ * kPanel;
        if (count < kPanel) std::fill_n(to, width_ * kPanel, 0.f);
        if (backward_) Panels{to, width_}.fill({weight + unit, 0, units_, 1}, count);
        for (int64_t gate = 0; !backward_ && gate < rule_.gates(); ++gate)
          Panels{to + gate * units_ * kPanel, units_}.fill({weight + (gate * units_ + unit) * units_, 0, 1, units_},
                                                           count);
      }
    });
  }

  void step_forward(const Job& job, Range step, Range before) const {
    constexpr int64_t kStride = 4 * kPanel;
    alignas(64) float hidden[kStrip * kStride];
    // A member that the last step did not have starts from its first state.
    const auto old_h = [&](int64_t m) {
      return m < before.size() ? job.output(0) + (before.begin + m) * units_ : job.input(2) + m * units_;
    };
    const int64_t first = job.members.begin;
    const int64_t split = std::clamp(before.size(), first, job.members.end);
    for (const Range some : {Range{first, split}, Range{split, job.members.end}}) {
      multiply_packed({old_h(some.begin), 0, units_, 1}, {job.weight, units_},
                      {some.size(), units_, rule_.gates() * kPanel}, hidden + (some.begin - first) * kStride, kStride,
                      false);
    }
    const int64_t n = units_, count = job.count;
    for (int64_t m = first; m < job.members.end; ++m) {
      const int64_t row = step.begin + m;
      const float* x = job.input(0) + row * width_ + job.unit;
      const float* old = old_h(m) + job.unit;
      float* g = hidden + (m - first) * kStride;
      float* h = job.output(0) + row * n + job.unit;
      alignas(64) float extra[kPanel];
      if (rule_.is_lstm) {
        float* c = job.output(2) + m * n + job.unit;
#pragma omp simd
        for (int64_t u = 0; u < count; ++u) {
          const float in = g[u] = math::sigmoid(x[u] + g[u]);
          const float forget = g[kPanel + u] = math::sigmoid(x[n + u] + g[kPanel + u]);
          const float candidate = g[2 * kPanel + u] = math::tanh(x[2 * n + u] + g[2 * kPanel + u]);
          const float out = g[3 * kPanel + u] = math::sigmoid(x[3 * n + u] + g[3 * kPanel + u]);
          extra[u] = c[u];
          c[u] = forget * c[u] + in * candidate;
          h[u] = out * math::tanh(c[u]);
        }
      } else {
        const float* bias = job.input(3) + job.unit;
#pragma omp simd
        for (int64_t u = 0; u < count; ++u) {
          const float reset = g[u] = math::sigmoid(x[u] + (g[u] + bias[u]));
          const float update = g[kPanel + u] = math::sigmoid(x[n + u] + (g[kPanel + u] + bias[n + u]));
          extra[u] = g[2 * kPanel + u] + bias[2 * n + u];
          const float candidate = g[2 * kPanel + u] = math::tanh(x[2 * n + u] + reset * extra[u]);
          h[u] = math::madd(old[u] - candidate, update, candidate);
        }
      }
      copy_floats(job.output(1) + m * n + job.unit, h, count);
      if (!saves_for_backward_) continue;
      float* saved_rows = job.output(2 + rule_.is_lstm) + row * rule_.saved_parts() * n + job.unit;
      for (int64_t gate = 0; gate < rule_.gates(); ++gate) copy_floats(saved_rows + gate * n, g + gate * kPanel, count);
      copy_floats(saved_rows + width_, extra, count);
      copy_floats(saved_rows + width_ + n, old, count);
    }
  }

  // The state's gradient first receives what the hidden gates of the step `before` pass back.
  void step_back(const Job& job, Range step, Range before) const {
    const int64_t n = units_;
    const int64_t count = job.count;
    const int64_t first = job.members.begin;
    float* const hidden_grads = job.output(rule_.is_lstm ? 0 : 2);
    multiply_packed({hidden_grads + (before.begin + first) * width_, 0, width_, 1}, {job.weight, width_},
                    {std::min(job.members.end, before.size()) - first, width_, count},
                    job.output(1) + first * n + job.unit, n, true);
    for (int64_t m = first; m < std::min(job.members.end, step.size()); ++m) {
      const int64_t row = step.begin + m;
      const float* given = job.input(0) + row * n + job.unit;
      const float* saved_rows = job.input(3 + rule_.is_lstm) + row * rule_.saved_parts() * n + job.unit;
      float* dx = job.output(0) + row * width_ + job.unit;
      float* state = job.output(1) + m * n + job.unit;
      if (rule_.is_lstm) {
        float* c_state = job.output(2) + m * n + job.unit;
#pragma omp simd
        for (int64_t u = 0; u < count; ++u) {
          const float in = saved_rows[u];
          const float forget = saved_rows[n + u];
          const float candidate = saved_rows[2 * n + u];
          const float out = saved_rows[3 * n + u];
          const float old = saved_rows[4 * n + u];
          const float squashed = math::tanh(forget * old + in * candidate);
          const float dh = given[u] + state[u];
          const float dc = dh * out * math::madd(-squashed, squashed, 1.f) + c_state[u];
          dx[u] = dc * candidate * (1 - in) * in;
          dx[n + u] = dc * old * (1 - forget) * forget;
          dx[2 * n + u] = dc * in * math::madd(-candidate, candidate, 1.f);
          dx[3 * n + u] = dh * squashed * (1 - out) * out;
          c_state[u] = dc * forget;
          state[u] = 0;
        }
      } else {
        float* dg = hidden_grads + row * width_ + job.unit;
#pragma omp simd
        for (int64_t u = 0; u < count; ++u) {
          const float reset = saved_rows[u];
          const float update = saved_rows[n + u];
          const float candidate = saved_rows[2 * n + u];
          const float dh = given[u] + state[u];
          const float d_candidate = dh * (1 - update) * math::madd(-candidate, candidate, 1.f);
          dg[u] = dx[u] = d_candidate * saved_rows[3 * n + u] * (1 - reset) * reset;
          dg[n + u] = dx[n + u] = (saved_rows[4 * n + u] - candidate) * dh * (1 - update) * update;
          dx[2 * n + u] = d_candidate;
          dg[2 * n + u] = d_candidate * reset;
          state[u] = dh * update;
        }
      }
    }
  }

  Recurrence rule_;
  int64_t backward_;
  bool saves_for_backward_;
  int64_t batch_, units_, width_, blocks_;
  std::vector<Range> steps_;  // their rows, in the order in which they run
};

}  // namespace

Kernel recurrent_kernel(const Task& task, const InputAliases&) { return Sequence(task); }

Kernel recurrent_grad_kernel(const Task& task, const InputAliases& aliases) { return recurrent_kernel(task, aliases); }

}  // namespace singa::cpu::SINGA_ISA
