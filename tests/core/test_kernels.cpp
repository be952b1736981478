// The CPU's kernels against plain loops in double. They need no torch, so they also run under an emulator of ARM.
#include <doctest/doctest.h>

#include <cmath>
#include <random>

#include "graph/math/elements.h"
#include "recorder.h"

namespace singa::testing {
namespace {

using Values = std::vector<double>;

// Its elements, in the order of memory, are multiples of 1/8 that every dtype holds exactly.
struct Tensor : Operand {
  explicit Tensor(const Dims& sizes, DType dtype = DType::F32) : Operand(keep(temporary(sizes, dtype))) {
    static std::mt19937 random;
    char* memory = buffer::claim_unused(*block);
    for (int64_t i = 0; i < product(sizes); ++i) {
      const int eighths = static_cast<int>(random() % 33) - 16;
      const float x = values.emplace_back(dtype == DType::I8 ? eighths : eighths / 8.0);
      if (dtype == DType::F32) reinterpret_cast<float*>(memory)[i] = x;
      if (dtype == DType::F16) reinterpret_cast<uint16_t*>(memory)[i] = elements::Half::narrow(x);
      if (dtype == DType::BF16) reinterpret_cast<uint16_t*>(memory)[i] = elements::BFloat::narrow(x);
      if (dtype == DType::I8) memory[i] = static_cast<char>(eighths);
    }
  }

  double operator[](int64_t i) const { return values[i]; }

  Values values;
};

Operand result(const Dims& sizes) { return keep(temporary(sizes)); }

void record(Operation operation, const std::vector<Operand>& inputs, const std::vector<Operand>& outputs,
            const std::vector<double>& scalars = {}) {
  Node node{info(operation.op).name, std::move(operation), {}, {}, {}, {}};
  for (const Operand& input : inputs) node.inputs.push_back(input);
  for (const Operand& output : outputs) node.outputs.push_back(output);
  for (double scalar : scalars) node.scalars.push_back({.real = scalar});
  buffer::record(std::move(node));
}

void check(const Operand& actual, const Values& expected, double tolerance) {
  const auto* data = reinterpret_cast<const float*>(buffer::read(*actual.block, "test"));
  int64_t wrong = 0;
  for (size_t i = 0; i < expected.size(); ++i)
    wrong += !(std::abs(data[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i])));
  buffer::end_read(*actual.block);
  CHECK(wrong == 0);
}

Values softmax(Values row) {
  double total = 0;
  for (double& x : row) total += x = std::exp(x);
  for (double& x : row) x /= total;
  return row;
}

struct Guarded {
  Guarded() { buffer::configure({.guard_bytes = true}); }
  ~Guarded() { buffer::configure({}); }
};

TEST_CASE_FIXTURE(Guarded, "products of each shape, layout and dtype") {
  for (DType dtype : {DType::F32, DType::F16, DType::BF16, DType::I8}) {
    for (auto [m, k, n] : {std::tuple(1, 131, 67), {5, 64, 70}, {3, 3, 3}, {61, 300, 83}}) {
      for (bool is_linear : {false, true}) {
        const Tensor a({m, k}, dtype == DType::I8 ? DType::F32 : dtype), b(is_linear ? Dims{n, k} : Dims{k, n}, dtype);
        Values expected(m * n);
        for (int i = 0; i < m * n; ++i) {
          for (int d = 0; d < k; ++d) expected[i] += a[i / n * k + d] * b[is_linear ? i % n * k + d : d * n + i % n];
        }
        Operand right = b;
        if (dtype == DType::I8) {
          Operation cast = copy_operation(DType::I8);
          cast.program = {{Instruction::Kind::Load, DType::I8},
                          {Instruction::Kind::Cast, DType::F32, 0, 1},
                          {Instruction::Kind::Store, DType::F32, 0, 1, 0, {1}}};
          record(cast, {b}, {right = temporary(b.view.sizes)});
        }
        const Operand out = result({m, n});
        record({Op::MatMul, MatMulOptions{}}, {a, is_linear ? transposed(right) : right}, {out});
        check(out, expected, 0);
      }
    }
  }
}

TEST_CASE_FIXTURE(Guarded, "direct, Winograd and depthwise convolutions, and their gradients") {
  for (auto [c, f, side, k, stride, groups] :
       {std::tuple(3, 9, 13, 5, 2, 1), {33, 35, 16, 3, 1, 1}, {33, 35, 7, 3, 1, 1}, {21, 21, 11, 3, 1, 21}}) {
    const int out_side = (side - 1) / stride + 1, per_group = c / groups;
    const Tensor x({2, c, side, side}), w({f, per_group, k, k}), dy({2, f, out_side, out_side});
    Values y(dy.values.size()), dx(x.values.size()), dw(w.values.size());
    for (int i = 0; i < std::ssize(y); ++i) {
      const int filter = i / out_side / out_side % f, image = i / out_side / out_side / f;
      for (int tap = 0; tap < per_group * k * k; ++tap) {
        const int row = i / out_side % out_side * stride + tap / k % k - k / 2;
        const int column = i % out_side * stride + tap % k - k / 2;
        if (std::min(row, column) < 0 || std::max(row, column) >= side) continue;
        const int from = ((image * c + (groups > 1 ? filter : tap / k / k)) * side + row) * side + column;
        const int weight = filter * per_group * k * k + tap;
        y[i] += x[from] * w[weight];
        dx[from] += dy[i] * w[weight];
        dw[weight] += dy[i] * x[from];
      }
    }
    const Window window{.kernel = {k, k}, .stride = {stride, stride}, .padding = {k / 2, k / 2}, .groups = groups};
    const Operand out = result(dy.view.sizes), x_grad = result(x.view.sizes), w_grad = result(w.view.sizes);
    record({Op::Conv, window}, {x, w}, {out});
    record({Op::ConvInputGrad, window}, {dy, w}, {x_grad});
    record({Op::ConvWeightGrad, window}, {dy, x}, {w_grad});
    check(out, y, 2e-4);
    check(x_grad, dx, 2e-4);
    check(w_grad, dw, 0);
  }
}

TEST_CASE_FIXTURE(Guarded, "attention with one query and with many") {
  constexpr int kKeys = 37, kFeatures = 22;
  for (int queries : {1, kKeys}) {
    const Tensor q({1, 1, queries, kFeatures}), k({1, 1, kKeys, kFeatures}), v(k.view.sizes);
    Values expected(q.values.size());
    for (int i = 0; i < queries; ++i) {
      Values scores(queries > 1 ? i + 1 : kKeys);
      for (size_t e = 0; e < scores.size() * kFeatures; ++e)
        scores[e / kFeatures] += q[i * kFeatures + e % kFeatures] * k[e] / 4;
      scores = softmax(scores);
      for (size_t e = 0; e < scores.size() * kFeatures; ++e)
        expected[i * kFeatures + e % kFeatures] += scores[e / kFeatures] * v[e];
    }
    const Operand out = result(q.view.sizes);
    record({Op::Attention, AttentionOptions{.causal = queries > 1}}, {q, k, v}, {out, result({1, 1, queries})},
           {0.25, 0, 0, 0});
    check(out, expected, 1e-5);
  }
}

TEST_CASE_FIXTURE(Guarded, "softmax, layer norm and sums") {
  constexpr int kLength = 1003;
  const Tensor x({1, kLength}), weight({kLength}), bias({kLength});
  const Operand shares = result({1, kLength}), normalised = result({1, kLength});
  record({Op::Softmax, SoftmaxOptions{}}, {x}, {shares});
  check(shares, softmax(x.values), 1e-8);

  double sum = 0, variance = 0;
  for (double each : x.values) sum += each;
  for (double each : x.values) variance += std::pow(each - sum / kLength, 2) / kLength;
  Values expected(kLength);
  for (int i = 0; i < kLength; ++i) expected[i] = (x[i] - sum / kLength) / std::sqrt(variance) * weight[i] + bias[i];
  record({Op::LayerNorm}, {x, weight, bias}, {normalised, result({1, 1}), result({1, 1})}, {0});
  check(normalised, expected, 1e-6);

  Recorder recorder;
  const Operand total = keep(recorder.sum(x));
  buffer::record_all(std::move(recorder.nodes));
  check(total, {sum}, 0);
}

TEST_CASE_FIXTURE(Guarded, "elementary functions") {
  const std::pair<Formula, double (*)(double)> functions[] = {{Formula::Exp, std::exp}, {Formula::Tanh, std::tanh},
                                                              {Formula::Sin, std::sin}, {Formula::Cos, std::cos},
                                                              {Formula::Erf, std::erf}, {Formula::Floor, std::floor}};
  const Tensor x({203});
  for (const auto& [formula, function] : functions) {
    Values expected = x.values;
    std::ranges::transform(expected, expected.begin(), function);
    const Operand out = result({203});
    buffer::record(map_node(formula, {x}, out));
    check(out, expected, 3e-7);
  }
}

}  // namespace
}  // namespace singa::testing
