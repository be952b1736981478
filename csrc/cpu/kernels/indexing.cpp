// Gather and scatter-add along one dimension, with an int64 index. Every index is checked before
// anything is written. Where the index is broadcast along the last dimension, whole rows move.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/loops.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// The walk over an index, the values that match it one to one, and the table that it points into.
class IndexWalk {
 public:
  IndexWalk(const Task& task, const View& table, const View& index, const View& values)
      : rule_(task.operation.attributes_as<Indexing>()),
        table_(table),
        index_(index),
        values_(values),
        last_(index.rank() - 1),
        extent_(table.sizes[rule_.dim]),
        jump_(std::exchange(table_.strides[rule_.dim], 0)) {}

  struct Row {
    int64_t table, index, values;  // offsets, in elements
  };

  int64_t extent() const { return extent_; }
  int64_t length() const { return index_.sizes[last_]; }
  int64_t rows() const { return index_.numel() / length(); }

  void check(const int64_t* index) const {
    View distinct = index_;
    for (size_t d = 0; d < distinct.rank(); ++d) {
      if (distinct.strides[d] == 0) distinct.sizes[d] = 1;
    }
    const int64_t lowest = rule_.wrap_negative ? -extent_ : 0;
    for_rows(distinct.sizes, 0, distinct.numel() / distinct.sizes[last_], [&](Row row) {
      for (int64_t i = 0; i < distinct.sizes[last_]; ++i) {
        const int64_t value = index[row.index + i * index_.strides[last_]];
        if ((value >= lowest && value < extent_) || is_ignored(value)) continue;
        throw Error(rule_.error, "index " + std::to_string(value) + " is out of bounds for a dimension of size " +
                                     std::to_string(extent_));
      }
    });
  }

  // Calls move(position, table offset, its stride, values offset, its stride, count) for each run
  // that shares an index. The position is -1 for an ignored one.
  template <class Move>
  void for_runs(const int64_t* index, int64_t begin, int64_t end, const Move& move) const {
    const int64_t index_step = index_.strides[last_], table_step = table_.strides[last_],
                  values_step = values_.strides[last_];
    const int64_t run = index_step == 0 ? length() : 1;
    for_rows(index_.sizes, begin, end, [&](Row row) {
      for (int64_t i = 0; i < length(); i += run) {
        const int64_t value = index[row.index + i * index_step];
        const int64_t position = is_ignored(value) ? -1 : value < 0 ? value + extent_ : value;
        move(position, row.table + i * table_step + position * jump_, table_step, row.values + i * values_step,
             values_step, run);
      }
    });
  }

 private:
  bool is_ignored(int64_t value) const { return rule_.has_ignored && value == rule_.ignored; }

  template <class Body>
  void for_rows(const Dims& sizes, int64_t begin, int64_t end, const Body& body) const {
    Dims position(last_);
    Row row{};
    const auto step = [&](size_t d, int64_t by) {
      position[d] += by;
      row = {row.table + by * table_.strides[d], row.index + by * index_.strides[d],
             row.values + by * values_.strides[d]};
    };
    int64_t rest = begin;
    for (size_t d = last_; d-- > 0; rest /= sizes[d]) step(d, rest % sizes[d]);
    for (; begin < end; ++begin) {
      body(row);
      for (size_t d = last_; d-- > 0; step(d, -sizes[d])) {
        step(d, 1);
        if (position[d] < sizes[d]) break;
      }
    }
  }

  Indexing rule_;
  View table_, index_, values_;
  size_t last_;
  int64_t extent_, jump_;
};

template <class T>
Kernel gather(const IndexWalk& walk) {
  return [=](const Arguments& arguments) {
    const T* table = reinterpret_cast<const T*>(arguments.inputs[0]);
    const auto* index = reinterpret_cast<const int64_t*>(arguments.inputs[1]);
    T* out = reinterpret_cast<T*>(arguments.outputs[0]);
    walk.check(index);
    parallel(walk.rows(), threads_for(walk.rows() * walk.length(), arguments.threads),
             [&](int64_t begin, int64_t end, int) {
               walk.for_runs(
                   index, begin, end,
                   [=](int64_t position, int64_t from, int64_t from_step, int64_t to, int64_t to_step, int64_t count) {
                     if (position >= 0 && count > 1 && from_step == 1 && to_step == 1) {
                       std::memcpy(out + to, table + from, count * sizeof(T));
                     } else {
                       for (int64_t i = 0; i < count; ++i)
                         out[to + i * to_step] = position < 0 ? 0 : table[from + i * from_step];
                     }
                   });
             });
  };
}

// Each thread owns a range of the table and walks the whole index, so sums keep the index's order.
template <class T>
Kernel scatter_add(const IndexWalk& walk) {
  return [=](const Arguments& arguments) {
    const auto* index = reinterpret_cast<const int64_t*>(arguments.inputs[1]);
    const T* values = reinterpret_cast<const T*>(arguments.inputs[2]);
    T* table = reinterpret_cast<T*>(arguments.outputs[0]);
    walk.check(index);
    parallel(walk.extent(), threads_for(walk.rows() * walk.length(), arguments.threads),
             [&](int64_t low, int64_t high, int) {
               walk.for_runs(
                   index, 0, walk.rows(),
                   [=](int64_t position, int64_t to, int64_t to_step, int64_t from, int64_t from_step, int64_t count) {
                     if (position < low || position >= high) return;
                     if (to_step == 1 && from_step == 1) {
#pragma omp simd
                       for (int64_t i = 0; i < count; ++i) table[to + i] += values[from + i];
                     } else {
                       for (int64_t i = 0; i < count; ++i) table[to + i * to_step] += values[from + i * from_step];
                     }
                   });
             });
  };
}

}  // namespace

Kernel gather_kernel(const Task& task) {
  const IndexWalk walk(task, task.inputs[0].view, task.inputs[1].view, task.outputs[0].view);
  const int64_t size = item_size(task.outputs[0].view.dtype);
  return (size == 1   ? gather<uint8_t>
          : size == 2 ? gather<uint16_t>
          : size == 4 ? gather<uint32_t>
                      : gather<uint64_t>)(walk);
}

Kernel scatter_add_kernel(const Task& task) {
  const IndexWalk walk(task, task.outputs[0].view, task.inputs[1].view, task.inputs[2].view);
  return with_lane(task.outputs[0].view.dtype, [&]<class T>(T) { return scatter_add<T>(walk); });
}

}  // namespace singa::cpu::SINGA_ISA
