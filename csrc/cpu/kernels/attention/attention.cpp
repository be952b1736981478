// Scaled dot-product attention, one block of scores at a time, with a running maximum and sum for each query, so that
// the score matrix is never stored (Dao et al., 2022).
#include "cpu/kernels/attention/score_block.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Shape = AttentionShape;

// With no more queries than this, most lanes of a block would be idle.
constexpr int64_t kFewQueries = kWidth / 4;

int64_t workspace_floats(const Shape& shape) { return 2 * kBlockFloats + (2 * kQueries + kKeys) * shape.width; }

// Some keys or values as floats. Narrower ones are widened into `memory`.
Rows block_of(const Shape& shape, const Arguments& arguments, size_t operand, int64_t head, Range keys, float* memory) {
  const Shape::Strides& strides = shape.operands[operand];
  char* const first = shape.head_of(arguments, operand, head) + keys.begin * strides.row * item_size(strides.dtype);
  if (strides.dtype == DType::F32) return {floats(first), strides.row};
  widening_loop(strides.dtype)(memory, first, {strides.row, 1}, keys.size(), shape.width);
  return {memory, shape.width};
}

// Heads usually lie interleaved, in rows too short for the processor to follow by itself.
class RowsAhead {
 public:
  RowsAhead(const Shape& shape, const Arguments& arguments, size_t operand, int64_t head)
      : first_(shape.head_of(arguments, operand, head)),
        stride_(shape.operands[operand].row * item_size(shape.operands[operand].dtype)),
        bytes_(shape.width * item_size(shape.operands[operand].dtype)) {}

  SINGA_INLINE void ask_for(int64_t row) const {
    for (int64_t i = 0; i < bytes_; i += kLineBytes) prefetch_far(first_ + row * stride_ + i);
  }

 private:
  const char* first_;
  int64_t stride_, bytes_;
};

void attend(const Shape& shape, const Arguments& arguments, int64_t head, Range queries, float* memory) {
  ScoreBlock block(shape, arguments, head, queries, memory);
  const int64_t width = shape.width, lanes = block.lanes;
  float* const scores = memory + kBlockFloats;
  float* const query = scores + kBlockFloats;
  float* const result = query + kQueries * width;
  float* const widened = result + kQueries * width;
  alignas(64) float largest[kQueries], totals[kQueries] = {};
  std::fill_n(largest, kQueries, -math::kInfinity);
  const auto ahead = [&](size_t operand, int64_t of) { return RowsAhead(shape, arguments, operand, of); };
  const RowsAhead keys_ahead = ahead(Shape::kKey, head), values_ahead = ahead(Shape::kValue, head);
  const RowsAhead results_ahead = ahead(shape.first_output, head);
  // The next job is for the block before this one, or for the last of the next head.
  const bool ends_head = queries.begin == 0;
  const RowsAhead queries_ahead = ahead(Shape::kQuery, head + ends_head), next_keys = ahead(Shape::kKey, head + 1);
  const int64_t next_query = (ends_head ? shape.queries : queries.begin) - queries.size();
  block.read_transposed(query, shape.rows(arguments, Shape::kQuery, head));

  block.for_keys([&](Range keys) {
    const int64_t count = keys.size();
    const bool is_last = keys.end == shape.keys_seen_by(queries.end - 1);
    multiply_cached(block_of(shape, arguments, Shape::kKey, head, keys, widened).from(0), query, kQueries,
                    {count, width, lanes}, scores, kQueries, false);
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
      float* const column = scores + lane;
      const Vec before = load(largest + lane);
      Vec most = before;
      block.for_scores(scores, lane, [&](int64_t k, Vec score) __attribute__((always_inline)) {
        store(column + k * kQueries, score);
        most = larger(score, most);
      });
      const Vec shift = most == -math::kInfinity ? Vec{} : most;
      Vec sum{};
      for (int64_t k = 0; k < count; ++k) {
        if (lane == 0) values_ahead.ask_for(keys.begin + k);
        if (lane == kWidth) is_last ? next_keys.ask_for(k) : keys_ahead.ask_for(keys.end + k);
        if (lane == 2 * kWidth && keys.begin == 0) results_ahead.ask_for(queries.begin + k);
        if (lane == 3 * kWidth && keys.begin == 0) queries_ahead.ask_for(next_query + k);
        const Vec weight = exponentials(load(column + k * kQueries) - shift);
        store(column + k * kQueries, weight);
        sum += weight;
      }
      const Vec earlier = exponentials(before - shift);
      store(largest + lane, most);
      store(totals + lane, madd(load(totals + lane), earlier, sum));
      for (int64_t f = 0; keys.begin > 0 && f < width; ++f)
        store(result + f * kQueries + lane, load(result + f * kQueries + lane) * earlier);
    }
    if (shape.rule.drops) {
      const float* const factors = block.dropout_factors();
      for (int64_t k = 0; k < count; ++k) {
        for (int64_t i = k * kQueries; i < k * kQueries + lanes; i += kWidth)
          store(scores + i, load(scores + i) * load(factors + i));
      }
    }
    multiply_cached(block_of(shape, arguments, Shape::kValue, head, keys, widened).transposed_from(0), scores, kQueries,
                    {width, count, lanes}, result, kQueries, keys.begin > 0);
  });

  // A query that may see no key gives zeros.
#pragma omp simd
  for (int64_t q = 0; q < lanes; ++q) {
    largest[q] = totals[q] == 0 ? 0 : largest[q] + math::log(totals[q]);
    totals[q] = totals[q] == 0 ? 1 : 1 / totals[q];
  }
  for (int64_t f = 0; f < width; ++f) {
    for (int64_t lane = 0; lane < lanes; lane += kWidth)
      store(result + f * kQueries + lane, load(result + f * kQueries + lane) * load(totals + lane));
  }
  const Rows out = shape.rows(arguments, shape.first_output, head);
  const Rows log_sums = shape.rows(arguments, shape.first_output + 1, head);
  transpose(out[queries.begin], out.stride, result, kQueries, queries.size(), width);
  for (int64_t q = 0; q < queries.size(); ++q) *log_sums[queries.begin + q] = largest[q];
}

}  // namespace

Kernel attention_kernel(const Task& task, const InputAliases&) {
  return [shape = Shape(task)](const Arguments& arguments) {
    if (shape.queries <= kFewQueries && !shape.rule.drops) return attend_one_by_one(shape, arguments);
    const int64_t heads = shape.batch * shape.heads, vectors = ceil_div(shape.queries, kWidth);
    const int64_t blocks = ceil_div(shape.queries, kQueries);
    const int threads = threads_for(heads * vectors * kWidth * shape.keys, arguments.threads, kGrain / 16);
    const Workspace workspace(workspace_floats(shape) * sizeof(float), threads);
    share_jobs(heads * blocks, threads, [&](int64_t job, int part) {
      // The blocks share the vectors evenly. Those that see the most keys of a causal head come first.
      const int64_t block = blocks - 1 - job % blocks;
      const Range queries{split_point(vectors, blocks, block) * kWidth,
                          std::min(shape.queries, split_point(vectors, blocks, block + 1) * kWidth)};
      attend(shape, arguments, job / blocks, queries, floats(workspace[part]));
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
