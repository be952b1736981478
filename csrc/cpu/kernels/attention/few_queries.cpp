// Attention for decoding. Each query is a row of dot products with the keys, and then a weighted sum of the values.
#include "cpu/kernels/attention/heads.h"
#include "cpu/kernels/reduction/reduce_run.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Shape = AttentionShape;

constexpr int64_t kKeysAtOnce = 256;

// It writes up to three more.
template <class E>
void dots_with(float* dots, const float* query, const char* memory, int64_t stride, int64_t count, int64_t width) {
  const auto* const keys = reinterpret_cast<const typename E::Stored*>(memory);
  for (int64_t k = 0; k < count; k += 4) {
    Vec sums[4] = {};
    for_vectors(width, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
      const Vec across = lanes.load(query + i);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        sums[j] = madd(across, load_widened<E>(keys + std::min(k + j, count - 1) * stride + i, lanes), sums[j]);
    });
    const Vec four = sum_each<float>(sums);
    std::memcpy(dots + k, &four, 4 * sizeof(float));
  }
}

// sum = sum * earlier + the weighted rows. The sums stay in registers, a few vectors at a time.
template <class E>
void add_weighted_rows(float* sum, float earlier, const float* weights, const char* memory, int64_t stride,
                       int64_t count, int64_t width) {
  const auto* const rows = reinterpret_cast<const typename E::Stored*>(memory);
  const auto add = [&]<int N>(int64_t first, Lanes lanes) __attribute__((always_inline)) {
    Vec sums[N] = {};
    for (int64_t r = 0; r < count; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < N; ++v)
        sums[v] = madd(broadcast(weights[r]), load_widened<E>(rows + r * stride + first + v * kWidth, lanes), sums[v]);
    }
#pragma GCC unroll 4
    for (int v = 0; v < N; ++v)
      lanes.store(sum + first + v * kWidth, madd(lanes.load(sum + first + v * kWidth), broadcast(earlier), sums[v]));
  };
  int64_t first = 0;
  for (; first + 4 * kWidth <= width; first += 4 * kWidth) add.template operator()<4>(first, Lanes(kWidth));
  for (; first < width; first += kWidth) add.template operator()<1>(first, Lanes(width - first));
}

void attend(const Shape& shape, const Arguments& arguments, int64_t head, int64_t query) {
  const Shape::Strides &of_keys = shape.operands[Shape::kKey], &of_values = shape.operands[Shape::kValue];
  const auto dots = elements::with_widened(of_keys.dtype, []<class E>(E) { return &dots_with<E>; });
  const auto add = elements::with_widened(of_values.dtype, []<class E>(E) { return &add_weighted_rows<E>; });
  const char* const keys = shape.head_of(arguments, Shape::kKey, head);
  const char* const values = shape.head_of(arguments, Shape::kValue, head);
  const float* const row = shape.rows(arguments, Shape::kQuery, head)[query];
  const float* const mask = shape.rule.masked ? shape.rows(arguments, shape.mask(), head)[query] : nullptr;
  float* const out = shape.rows(arguments, shape.first_output, head)[query];
  const float scale = shape.scale(arguments);
  const int64_t width = shape.width;
  std::fill_n(out, width, 0.f);
  alignas(64) float scores[kKeysAtOnce];
  float largest = -math::kInfinity, total = 0;
  // The part of a static cache that has not been filled yet is masked, and is not read.
  int64_t seen = shape.keys_seen_by(query);
  while (mask && seen > 0 && mask[seen - 1] == -math::kInfinity) --seen;
  for (int64_t start = 0; start < seen; start += kKeysAtOnce) {
    const int64_t count = std::min(kKeysAtOnce, seen - start);
    dots(scores, row, keys + start * of_keys.row * item_size(of_keys.dtype), of_keys.row, count, width);
    Vec most = broadcast(largest), sum{};
    for_vectors(count, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
      Vec score = lanes.load(scores + i) * scale;
      if (mask) score += lanes.load(mask + start + i);
      score = lane_numbers<float>() < lanes.count() ? score : broadcast(-math::kInfinity);
      store(scores + i, score);
      most = larger(score, most);
    });
    const float before = std::exchange(largest, reduce_lanes<ReduceOp::Max, float>(most)[0]);
    const float shift = largest == -math::kInfinity ? 0 : largest, earlier = math::exp_term(before - shift);
    for (int64_t i = 0; i < count; i += kWidth) {
      store(scores + i, exponentials(load(scores + i) - shift));
      sum += load(scores + i);
    }
    total = total * earlier + reduce_lanes<ReduceOp::Sum, float>(sum)[0];
    add(out, earlier, scores, values + start * of_values.row * item_size(of_values.dtype), of_values.row, count, width);
  }
  // A query that may see no key gives zeros.
  const float factor = total == 0 ? 1 : 1 / total;
  for (int64_t i = 0; i < width; ++i) out[i] *= factor;
  *shape.rows(arguments, shape.first_output + 1, head)[query] = total == 0 ? 0 : largest + math::log(total);
}

}  // namespace

void attend_one_by_one(const AttentionShape& shape, const Arguments& arguments) {
  const int64_t rows = shape.batch * shape.heads * shape.queries;
  const int threads = threads_for(rows * shape.keys * shape.width, arguments.threads, 2 * kGrain);
  parallel(rows, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) attend(shape, arguments, row / shape.queries, row % shape.queries);
  });
}

}  // namespace singa::cpu::SINGA_ISA
