// Attention's gradients. Each block of scores is made again from the saved log-sum-exp.
#include "cpu/kernels/attention/score_block.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Shape = AttentionShape;

int64_t padded_width(const Shape& shape) { return round_up(shape.width, kWidth); }
int64_t workspace_floats(const Shape& shape) { return 3 * kBlockFloats + 5 * kQueries * padded_width(shape); }

// Writes these queries' gradient, and adds their share to those of the keys and the values.
void differentiate(const Shape& shape, const Arguments& arguments, int64_t head, Range queries, Rows key_grad,
                   Rows value_grad, float* memory) {
  ScoreBlock block(shape, arguments, head, queries, memory);
  const int64_t width = shape.width, padded = padded_width(shape), lanes = block.lanes;
  const auto rows = [&](size_t operand) { return shape.rows(arguments, operand, head); };
  float* const weights = memory + kBlockFloats;
  float* const grads = weights + kBlockFloats;
  const auto matrix = [&](int number) { return grads + kBlockFloats + number * kQueries * padded; };
  float *const query_columns = matrix(0), *const given_columns = matrix(1), *const query_grad = matrix(2);
  float *const query_rows = matrix(3), *const given_rows = matrix(4);
  const Rows query = rows(Shape::kQuery), key = rows(Shape::kKey), value = rows(Shape::kValue);
  const Rows given = rows(Shape::kResultGrad), log_sums = rows(Shape::kLogSums);

  alignas(64) float shifts[kQueries] = {}, alongs[kQueries];
  block.read_transposed(query_columns, query);
  block.read_transposed(given_columns, given);
  block.read_transposed(query_grad, rows(Shape::kResult));
  for (int64_t lane = 0; lane < lanes; lane += kWidth) {
    Vec along{};
    for (int64_t i = lane; i < width * kQueries; i += kQueries)
      along = madd(load(given_columns + i), load(query_grad + i), along);
    store(alongs + lane, along);
  }
  for (int64_t q = 0; q < queries.size(); ++q) {
    shifts[q] = *log_sums[queries.begin + q];
    for_vectors(width, [&](int64_t i, Lanes used) __attribute__((always_inline)) {
      store(query_rows + q * padded + i, used.load(query[queries.begin + q] + i));
      store(given_rows + q * padded + i, used.load(given[queries.begin + q] + i));
    });
  }

  const float scale = shape.scale(arguments);
  block.for_keys([&](Range keys) {
    const int64_t count = keys.size();
    multiply_cached(key.from(keys.begin), query_columns, kQueries, {count, width, lanes}, weights, kQueries, false);
    multiply_cached(value.from(keys.begin), given_columns, kQueries, {count, width, lanes}, grads, kQueries, false);
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
      const Vec shift = load(shifts + lane);
      block.for_scores(weights, lane, [&](int64_t k, Vec score) __attribute__((always_inline)) {
        store(weights + k * kQueries + lane, exponentials(score - shift));
      });
    }
    const float* const factors = shape.rule.drops ? block.dropout_factors() : nullptr;
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
      const Vec along = load(alongs + lane);
      for (int64_t i = lane; i < count * kQueries; i += kQueries) {
        const Vec weight = load(weights + i), grad = factors ? load(grads + i) * load(factors + i) : load(grads + i);
        store(grads + i, weight * (grad - along) * scale);
        if (factors) store(weights + i, weight * load(factors + i));
      }
    }
    multiply_cached(key.transposed_from(keys.begin), grads, kQueries, {width, count, lanes}, query_grad, kQueries,
                    keys.begin > 0);
    const Shape3 per_key{count, queries.size(), width};
    multiply_cached({weights, 0, kQueries, 1}, given_rows, padded, per_key, value_grad[keys.begin], value_grad.stride,
                    true);
    multiply_cached({grads, 0, kQueries, 1}, query_rows, padded, per_key, key_grad[keys.begin], key_grad.stride, true);
  });
  const Rows out = rows(shape.first_output);
  transpose(out[queries.begin], out.stride, query_grad, kQueries, queries.size(), width);
}

}  // namespace

Kernel attention_grad_kernel(const Task& task, const InputAliases&) {
  return [shape = Shape(task)](const Arguments& arguments) {
    const int64_t group = shape.operands[Shape::kKey].group, key_heads = shape.batch * shape.heads / group;
    const int64_t blocks = ceil_div(shape.queries, kQueries), width = shape.width, size = shape.keys * width;
    const int threads = threads_for(key_heads * group * shape.queries * shape.keys, arguments.threads, kGrain / 32);
    // With too few heads of keys to go round, threads share a head's blocks of queries, and its gradients are sums.
    const int64_t shares = threads == 1 ? 1 : std::min(ceil_div(2 * threads, key_heads), group * blocks);
    const Scratch partials((shares - 1) * key_heads * 2 * size * sizeof(float));
    const Workspace workspace(workspace_floats(shape) * sizeof(float), threads);
    // `which` is zero for the keys, and one for the values.
    const auto sums = [&](int64_t key_head, int64_t share, int which) {
      if (share == 0) return shape.rows(arguments, shape.first_output + 1 + which, key_head * group);
      return Rows{floats(partials.data()) + (((share - 1) * key_heads + key_head) * 2 + which) * size, width};
    };
    share_jobs(key_heads * shares, threads, [&](int64_t job, int part) {
      const int64_t key_head = job / shares, share = job % shares;
      const Rows key_grad = sums(key_head, share, 0), value_grad = sums(key_head, share, 1);
      for (int64_t k = 0; k < shape.keys; ++k) {
        for_vectors(width, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
          lanes.store(key_grad[k] + i, Vec{});
          lanes.store(value_grad[k] + i, Vec{});
        });
      }
      for (int64_t block = share; block < group * blocks; block += shares) {
        const int64_t first = block / group * kQueries;
        differentiate(shape, arguments, key_head * group + block % group,
                      {first, std::min(shape.queries, first + kQueries)}, key_grad, value_grad,
                      floats(workspace[part]));
      }
    });
    if (!partials) return;
    parallel(key_heads * 2 * shape.keys, threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t key_head = row / shape.keys / 2, which = row / shape.keys % 2, k = row % shape.keys;
        float* const sum = sums(key_head, 0, which)[k];
        for (int64_t share = 1; share < shares; ++share) {
          const float* const partial = sums(key_head, share, which)[k];
#pragma omp simd
          for (int64_t i = 0; i < width; ++i) sum[i] += partial[i];
        }
      }
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
