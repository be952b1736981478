// Scaled dot-product attention and its gradients, one block of scores at a time, so that the score
// matrix is never stored (Dao et al., 2022). Forward keeps a running maximum and sum for each query;
// backward makes each block again from the saved log-sum-exp. Operands are [batch, head, position,
// feature] with contiguous features. Several heads of queries may share one head of keys.
#include "cpu/kernels/matmul/gemm.h"
#include "cpu/kernels/reduction/reduce_run.h"
#include "graph/math/philox.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// A block of scores fits the first-level cache. Its rows are padded so that they do not share sets.
constexpr int64_t kKeys = 128;
constexpr int64_t kQueries = 48;
constexpr int64_t kScoreStride = kKeys + 16;
// A forward job packs the keys once for up to this many queries.
constexpr int64_t kMostQueriesPerJob = 8 * kQueries;
// With no more queries than this, packing would cost more than the arithmetic.
constexpr int64_t kFewQueries = 2;

// One head's rows.
struct Rows {
  float* data;
  int64_t stride, width;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row) const { return {(*this)[row], 0, stride, 1}; }
  Matrix transposed_from(int64_t row) const { return {(*this)[row], 0, 1, stride}; }
  void clear(Range rows) const {
    for (int64_t r = rows.begin; r < rows.end; ++r)
      for_vectors(width, [row = (*this)[r]](int64_t i, Lanes lanes)
                             __attribute__((always_inline)) { lanes.store(row + i, Vec{}); });
  }
};

float dot(const float* a, const float* b, int64_t count) {
  Vec sum{};
  for (int64_t i = 0; i < count; i += kWidth)
    sum = madd(Lanes(count - i).load(a + i), Lanes(count - i).load(b + i), sum);
  return reduce_lanes<ReduceOp::Sum, float>(sum)[0];
}

void scale_row(float* row, int64_t count, float factor) {
  for_vectors(count, [&](int64_t i, Lanes lanes)
                         __attribute__((always_inline)) { lanes.store(row + i, lanes.load(row + i) * factor); });
}

// The sums stay in registers, a few vectors at a time.
void add_weighted_rows(float* sum, const float* weights, Rows rows, int64_t count) {
  const auto add = [&]<int N>(int64_t first, Lanes lanes) __attribute__((always_inline)) {
    Vec sums[N];
#pragma GCC unroll 4
    for (int v = 0; v < N; ++v) sums[v] = lanes.load(sum + first + v * kWidth);
    for (int64_t r = 0; r < count; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < N; ++v)
        sums[v] = madd(broadcast(weights[r]), lanes.load(rows[r] + first + v * kWidth), sums[v]);
    }
#pragma GCC unroll 4
    for (int v = 0; v < N; ++v) lanes.store(sum + first + v * kWidth, sums[v]);
  };
  int64_t first = 0;
  for (; first + 4 * kWidth <= rows.width; first += 4 * kWidth) add.operator()<4>(first, Lanes(kWidth));
  for (; first < rows.width; first += kWidth) add.operator()<1>(first, Lanes(rows.width - first));
}

class AttentionKernel {
 public:
  explicit AttentionKernel(const Task& task)
      : rule_(task.operation.attributes.as<AttentionOptions>()),
        first_scalar_(task.first_scalar),
        backward_(task.op() == Op::AttentionGrad) {
    views_.reserve(task.inputs.size() + task.outputs.size());
    for (const std::vector<Use>* uses : {&task.inputs, &task.outputs}) {
      for (const Use& use : *uses) views_.push_back(use.view);
    }
    first_output_ = task.inputs.size();
    heads_ = views_[0].sizes[1];
    queries_ = views_[0].sizes[2];
    keys_ = views_[1].sizes[2];
    group_ = heads_ / views_[1].sizes[1];
  }

  void operator()(const Arguments& arguments) const {
    const int64_t batch = views_[0].sizes[0];
    const int64_t widest = round_up(std::max(views_[0].sizes[3], views_[2].sizes[3]), kPanel);
    const int threads = threads_for(batch * heads_ * queries_ * keys_, arguments.threads, kGrain / 32);
    const Workspace workspace(
        (kPackedBlocks * kKeys * widest + 3 * kQueries * kScoreStride + 2 * kMostQueriesPerJob) * sizeof(float),
        threads);
    if (backward_) return backward(arguments, workspace, widest, threads);
    const int64_t span =
        std::min(kMostQueriesPerJob, round_up(ceil_div(queries_, ceil_div(4 * threads, batch * heads_)), kQueries));
    const int64_t spans = ceil_div(queries_, span);
    share_jobs(batch * heads_ * spans, threads, [&](int64_t job, int part) {
      const int64_t first = job % spans * span;
      Job(*this, arguments, floats(workspace[part]), widest, job / spans)
          .forward({first, std::min(queries_, first + span)});
    });
  }

 private:
  static constexpr int kPackedBlocks = 4;

  // With too few heads to go round, threads share a head's blocks of keys, and the queries' gradient is a sum.
  void backward(const Arguments& arguments, const Workspace& workspace, int64_t widest, int threads) const {
    const int64_t heads = views_[0].sizes[0] * heads_;
    const int64_t width = views_[0].sizes[3];
    const int64_t size = heads * queries_ * width;
    const int64_t shares = threads == 1 ? 1 : std::min(ceil_div(2 * threads, heads / group_), ceil_div(keys_, kKeys));
    const Scratch partials((shares - 1) * size * sizeof(float));
    const auto job = [&](int64_t head, int part) {
      return Job(*this, arguments, floats(workspace[part]), widest, head);
    };
    share_jobs(heads / group_ * shares, threads, [&](int64_t number, int part) {
      const int64_t share = number % shares;
      job(number / shares * group_, part)
          .backward(share, shares, share > 0 ? floats(partials.data()) + (share - 1) * size : nullptr);
    });
    if (!partials) return;
    parallel(heads * queries_, threads, [&](int64_t begin, int64_t end, int part) {
      for (int64_t row = begin; row < end; ++row) {
        float* sum = job(row / queries_, part).rows(first_output_)[row % queries_];
        for (int64_t share = 1; share < shares; ++share) {
          const float* partial = floats(partials.data()) + (share - 1) * size + row * width;
#pragma omp simd
          for (int64_t i = 0; i < width; ++i) sum[i] += partial[i];
        }
      }
    });
  }

  class Job {
   public:
    Job(const AttentionKernel& kernel, const Arguments& arguments, float* memory, int64_t widest, int64_t head)
        : k_(kernel),
          operands_(arguments.inputs),
          scalars_(arguments.scalars + kernel.first_scalar_),
          scale_(scalars_[0].real),
          head_(head),
          packed_(memory),
          packed_floats_(kKeys * widest),
          scores_(memory + kPackedBlocks * packed_floats_) {}

    void forward(Range queries) {
      const Rows q = rows(0);
      const Rows key = rows(1);
      const Rows value = rows(2);
      const Rows out = rows(k_.first_output_);
      const Rows log_sums = rows(k_.first_output_ + 1);
      float* largest = scores(3, 0) - queries.begin;
      float* totals = largest + kMostQueriesPerJob;
      std::fill(largest + queries.begin, largest + queries.end, -math::kInfinity);
      std::fill(totals + queries.begin, totals + queries.end, 0.f);
      out.clear(queries);
      const bool packs = queries.size() > kFewQueries;
      for (int64_t start = 0; start < visible(queries.end - 1); start += kKeys) {
        const int64_t count = std::min(kKeys, visible(queries.end - 1) - start);
        const Panels keys = packs ? pack(0, key.transposed_from(start), q.width, count) : Panels{};
        const Panels values = packs ? pack(1, value.from(start), count, value.width) : Panels{};
        for_blocks(queries, start, count, [&](Range block, int64_t columns) {
          if (packs)
            multiply_packed(q.from(block.begin), keys, {block.size(), q.width, columns}, scores(0, 0), kScoreStride,
                            false);
          // In two passes, so that no row's exponentials wait for its maximum.
          float maxima[kQueries];
          for (int64_t r = block.begin; r < block.end; ++r) {
            float* row = scores(0, r - block.begin);
            for (int64_t c = 0; !packs && c < columns; ++c) row[c] = dot(q[r], key[start + c], q.width);
            maxima[r - block.begin] = math::max(largest[r], finish_scores(row, r, start, columns));
          }
          for (int64_t r = block.begin; r < block.end; ++r) {
            float* row = scores(0, r - block.begin);
            const float most = maxima[r - block.begin];
            const float shift = most == -math::kInfinity ? 0 : most;
            const float earlier = start > 0 ? std::exp(largest[r] - shift) : 0;
            totals[r] = totals[r] * earlier + exponentiate(row, columns, shift);
            largest[r] = most;
            if (start > 0) scale_row(out[r], out.width, earlier);
            if (k_.rule_.drops) drop(row, r, start, columns);
            if (!packs) add_weighted_rows(out[r], row, {value[start], value.stride, value.width}, columns);
          }
          if (packs)
            multiply_packed({scores(0, 0), 0, kScoreStride, 1}, values, {block.size(), columns, out.width},
                            out[block.begin], out.stride, true);
        });
      }
      for (int64_t r = queries.begin; r < queries.end; ++r) {
        const bool blind = totals[r] == 0;  // a query that may see no key gives zeros
        scale_row(out[r], out.width, blind ? 1 : 1 / totals[r]);
        *log_sums[r] = blind ? 0 : largest[r] + std::log(totals[r]);
      }
    }

    // For every `shares`-th block of one head of keys, and the heads of queries that use it. If there is
    // a `partial`, the queries' gradient goes there, contiguously.
    void backward(int64_t share, int64_t shares, float* partial) {
      const Rows key = rows(1);
      const Rows value = rows(2);
      const Rows key_grad = rows(k_.first_output_ + 1);
      const Rows value_grad = rows(k_.first_output_ + 2);
      for (int64_t start = share * kKeys; start < k_.keys_; start += shares * kKeys) {
        const Range block{start, std::min(k_.keys_, start + kKeys)};
        key_grad.clear(block);
        value_grad.clear(block);
      }
      for (const int64_t end = head_ + k_.group_; head_ < end; ++head_) {
        const Rows q = rows(0);
        const Rows out_grad = rows(3);
        const Rows out = rows(4);
        const Rows log_sums = rows(5);
        const Rows q_grad =
            partial ? Rows{partial + head_ * k_.queries_ * q.width, q.width, q.width} : rows(k_.first_output_);
        q_grad.clear({0, k_.queries_});
        for (int64_t start = share * kKeys; start < visible(k_.queries_ - 1); start += shares * kKeys) {
          const int64_t count = std::min(kKeys, k_.keys_ - start);
          const Panels keys_across = pack(0, key.transposed_from(start), q.width, count);
          const Panels keys_down = pack(1, key.from(start), count, q.width);
          const Panels values_across = pack(2, value.transposed_from(start), out.width, count);
          for_blocks({0, k_.queries_}, start, count, [&](Range block, int64_t columns) {
            const int64_t first = block.begin, height = block.size();
            multiply_packed(q.from(first), keys_across, {height, q.width, columns}, scores(0, 0), kScoreStride, false);
            multiply_packed(out_grad.from(first), values_across, {height, out.width, columns}, scores(1, 0),
                            kScoreStride, false);
            for (int64_t r = first; r < block.end; ++r)
              differentiate(r, r - first, start, columns, *log_sums[r], dot(out_grad[r], out[r], out.width));
            multiply_packed({scores(1, 0), 0, kScoreStride, 1}, keys_down, {height, columns, q.width}, q_grad[first],
                            q_grad.stride, true);
            multiply_packed({scores(0, 0), 0, 1, kScoreStride}, pack(3, out_grad.from(first), height, out.width),
                            {columns, height, out.width}, value_grad[start], value_grad.stride, true);
            multiply_packed({scores(1, 0), 0, 1, kScoreStride}, pack(3, q.from(first), height, q.width),
                            {columns, height, q.width}, key_grad[start], key_grad.stride, true);
          });
        }
      }
    }

    Rows rows(size_t operand) const {
      const View& view = k_.views_[operand];
      const int64_t head = head_ % k_.heads_ / (k_.heads_ / view.sizes[1]);
      return {floats(operands_[operand]) + head_ / k_.heads_ * view.strides[0] + head * view.strides[1],
              view.strides[2], view.sizes[view.rank() - 1]};
    }

   private:
    float* scores(int block, int64_t row) const { return scores_ + (block * kQueries + row) * kScoreStride; }
    int64_t visible(int64_t query) const { return k_.rule_.causal ? std::min(query + 1, k_.keys_) : k_.keys_; }

    Panels pack(int block, const Matrix& matrix, int64_t depth, int64_t columns) const {
      const Panels panels{packed_ + block * packed_floats_, depth};
      panels.clear_tail(columns);
      panels.fill(matrix, columns);
      return panels;
    }

    // The blocks of queries that see any of these keys, and how many of them.
    template <class Body>
    void for_blocks(Range queries, int64_t start, int64_t count, const Body& body) const {
      for (int64_t first = std::max(queries.begin, k_.rule_.causal ? start : 0); first < queries.end;
           first += kQueries) {
        const Range block{first, std::min(queries.end, first + kQueries)};
        body(block, std::min(count, visible(block.end - 1) - start));
      }
    }

    // Scales and masks a row, and returns its maximum. Hidden scores fill its last vector, so later passes need no
    // tail.
    SINGA_INLINE float finish_scores(float* row, int64_t query, int64_t start, int64_t count) const {
      const float* mask = k_.rule_.masked ? rows(k_.first_output_ - 1)[query] + start : nullptr;
      const int32_t seen = static_cast<int32_t>(std::min(count, visible(query) - start));
      const float scale = scale_;
      const Vec hidden = broadcast(-math::kInfinity);
      Vec most = hidden;
      for_vectors(count, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
        Vec score = lanes.load(row + i) * scale;
        if (mask) score += lanes.load(mask + i);
        score = lane_numbers<float>() < seen - static_cast<int32_t>(i) ? score : hidden;
        store(row + i, score);
        most = combine<ReduceOp::Max>(most, score);
      });
      return reduce_lanes<ReduceOp::Max, float>(most)[0];
    }

    // For a finished row. Returns the sum of the exponentials.
    SINGA_INLINE static float exponentiate(float* row, int64_t count, float shift) {
      Vec sum{};
      for (int64_t i = 0; i < count; i += kWidth) {
#pragma omp simd
        for (int l = 0; l < kWidth; ++l) row[i + l] = math::exp_term(row[i + l] - shift);
        sum += load(row + i);
      }
      return reduce_lanes<ReduceOp::Sum, float>(sum)[0];
    }

    // Whether a score is dropped depends on its position alone. Rows have room for whole counters.
    void drop(float* row, int64_t query, int64_t start, int64_t count) const {
      const double share = scalars_[1].real;
      const uint32_t threshold = static_cast<uint32_t>(share * 0x1p32);
      const float factor = static_cast<float>(1 / (1 - share));
      const uint64_t seed = scalars_[2].integer;
      const uint64_t counter = scalars_[3].integer + (head_ * k_.queries_ + query) * ceil_div(k_.keys_, 4) + start / 4;
      uint32_t words[kKeys];
      for (int64_t i = 0; i < ceil_div(count, 4); ++i) {
        const PhiloxWords w = philox(seed, counter + i);
        words[4 * i] = w.a;
        words[4 * i + 1] = w.b;
        words[4 * i + 2] = w.c;
        words[4 * i + 3] = w.d;
      }
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) row[i] *= words[i] < threshold ? 0 : factor;
    }

    // Turns a row of products into the weights that forward used, and the next block's into the products' gradient.
    void differentiate(int64_t query, int64_t row, int64_t start, int64_t count, float log_sum, float along) const {
      float* weights = scores(0, row);
      float* grad = scores(1, row);
      float* kept = scores(2, 0);
      finish_scores(weights, query, start, count);
      exponentiate(weights, count, log_sum);
      for (int64_t i = 0; i < count; i += kWidth) store(kept + i, broadcast(1.f));
      if (k_.rule_.drops) drop(kept, query, start, count);
      const float scale = scale_;
      for_vectors(count, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
        const Vec weight = load(weights + i), factor = load(kept + i);
        store(grad + i, weight * (lanes.load(grad + i) * factor - along) * scale);
        store(weights + i, weight * factor);
      });
    }

    const AttentionKernel& k_;
    char* const* operands_;
    const Scalar* scalars_;
    const float scale_;
    int64_t head_;  // of the queries, counted across the batch
    float* const packed_;
    const int64_t packed_floats_;
    float* const scores_;
  };

  AttentionOptions rule_;
  int first_scalar_;
  bool backward_;
  std::vector<View> views_;
  size_t first_output_;
  int64_t heads_, queries_, keys_, group_;
};

}  // namespace

Kernel attention_kernel(const Task& task, const InputAliases&) { return AttentionKernel(task); }

Kernel attention_grad_kernel(const Task& task, const InputAliases& aliases) { return attention_kernel(task, aliases); }

}  // namespace singa::cpu::SINGA_ISA
