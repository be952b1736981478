// A block of scores, with a row for each key and a lane for each query. A query's maximum and sum are then elementwise
// work, the keys and the values are multiplied where they lie, and the block is already the form that a product's right
// operand needs.
#pragma once

#include "cpu/kernels/attention/heads.h"
#include "graph/math/philox.h"

namespace singa::cpu::SINGA_ISA {

// A block fits the first-level cache beside its queries.
constexpr int64_t kKeys = 64, kQueries = 64;
constexpr int64_t kBlockFloats = kKeys * kQueries;

// Turns the products of some queries of one head into scores, and drops some of their weights.
class ScoreBlock {
 public:
  // `memory` holds kBlockFloats.
  ScoreBlock(const AttentionShape& shape, const Arguments& arguments, int64_t head, Range queries, float* memory)
      : head(head),
        queries(queries),
        lanes(round_up(queries.size(), kWidth)),
        shape_(shape),
        arguments_(arguments),
        scale_(broadcast(shape.scale(arguments))),
        mask_(shape.rule.masked ? shape.rows(arguments, shape.mask(), head) : Rows{}),
        memory_(memory) {}

  // Writes the rows of these queries as columns, with zeros in the lanes after them.
  void read_transposed(float* to, Rows rows) const {
    for (int64_t f = 0; queries.size() < lanes && f < shape_.width; ++f)
      store(to + f * kQueries + lanes - kWidth, Vec{});
    transpose(to, kQueries, rows[queries.begin], rows.stride, shape_.width, queries.size());
  }

  // Calls body(keys) for each block that any of the queries sees.
  template <class Body>
  void for_keys(const Body& body) {
    const int64_t end = shape_.keys_seen_by(queries.end - 1);
    for (int64_t start = 0; start < end; start += kKeys) {
      keys_ = {start, std::min(end, start + kKeys)};
      if (mask_.data && mask_.stride != 0)
        transpose(memory_, kQueries, mask_[queries.begin] + start, mask_.stride, keys_.size(), queries.size());
      body(keys_);
    }
  }

  // Calls body(row, score) for each key of the block, in the vector of queries that starts at `lane`.
  template <class Body>
  SINGA_INLINE void for_scores(const float* products, int64_t lane, const Body& body) const {
    const int64_t count = keys_.size();
    const Vec scale = scale_;
    // A lane sees the rows up to its own number here.
    const int64_t first_diagonal = shape_.rule.causal ? queries.begin + lane - keys_.begin : kKeys;
    if (!mask_.data && first_diagonal >= count - 1) {
      for (int64_t k = 0; k < count; ++k) body(k, load(products + k * kQueries + lane) * scale);
      return;
    }
    const IntVec last_seen = lane_numbers<float>() + static_cast<int32_t>(std::min(first_diagonal, kKeys));
    const Lanes used(queries.size() - lane);
    for (int64_t k = 0; k < count; ++k) {
      Vec score = load(products + k * kQueries + lane) * scale;
      if (mask_.data)
        score += mask_.stride == 0 ? broadcast(mask_.data[keys_.begin + k]) : used.load(memory_ + k * kQueries + lane);
      body(k, last_seen >= static_cast<int32_t>(k) ? score : broadcast(-math::kInfinity));
    }
  }

  // Returns a block of each weight's factor, in place of the mask. Whether one is dropped depends on its position
  // alone.
  const float* dropout_factors() const {
    const Scalar* const scalars = arguments_.scalars + shape_.first_scalar;
    const uint32_t threshold = static_cast<uint32_t>(scalars[1].real * 0x1p32);
    const float factor = static_cast<float>(1 / (1 - scalars[1].real));
    const uint64_t seed = scalars[2].integer, per_query = ceil_div(shape_.keys, 4);
    const uint64_t first = scalars[3].integer + (head * shape_.queries + queries.begin) * per_query + keys_.begin / 4;
    for (int64_t k = 0; k < keys_.size(); k += 4) {
      float* const rows = memory_ + k * kQueries;
#pragma GCC ivdep
      for (int64_t q = 0; q < lanes; ++q) {
        const auto [a, b, c, d] = philox(seed, first + q * per_query + k / 4);
        rows[q] = a < threshold ? 0 : factor;
        rows[kQueries + q] = b < threshold ? 0 : factor;
        rows[2 * kQueries + q] = c < threshold ? 0 : factor;
        rows[3 * kQueries + q] = d < threshold ? 0 : factor;
      }
    }
    return memory_;
  }

  const int64_t head;
  const Range queries;
  const int64_t lanes;

 private:
  const AttentionShape& shape_;
  const Arguments& arguments_;
  const Vec scale_;
  const Rows mask_;
  float* const memory_;
  Range keys_{};
};

}  // namespace singa::cpu::SINGA_ISA
