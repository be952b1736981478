// Fusion by inlining: a Map that makes a temporary is written into the programs that read it, through
// whatever view they have, and the temporary is never stored. Gathers are Maps and scatters run
// programs, so this also turns gather, elementwise, scatter into one kernel with no row per edge.
//
// It is legal when every reader runs a program and the Map's inputs still hold their values there.
// It is done when it neither repeats much work nor keeps more memory alive than it saves.
#include <optional>

#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

// Shares are counted in these parts of a whole, so that they are sizes, and a plan knows for which sizes it holds.
constexpr int64_t kWhole = 1024;
// An addition in cache takes about this share of the time that moving an element takes.
constexpr int64_t kWorkCost = kWhole / 8;
// Per-channel and per-row inputs come on top of the one large input that may stand in for the result.
constexpr int64_t kSameSize = kWhole * 5 / 4;

// It is capped far above what any decision turns on, so that nothing overflows.
Size share(Size part, Size whole) { return smaller(part / whole, kWhole) * kWhole + part % whole * kWhole / whole; }

class Inliner {
 public:
  Inliner(Graph& graph, bool through_indices) : graph_(graph), usage_(graph), through_indices_(through_indices) {}

  void run() {
    for (int t = 0; t < std::ssize(graph_.tasks); ++t) {
      Task& task = graph_.tasks[t];
      if (task.op() != Op::Map || task.outputs.size() != 1 || !usage_[task.outputs[0].value].written_once) continue;
      usage_.readers(task.outputs[0].value, readers_);
      if (!readers_.empty() && is_worthwhile(t) && rewrite_readers(task)) task.outputs.clear();
    }
    graph_.drop_emptied();
  }

 private:
  bool is_worthwhile(int t) const {
    const Task& task = graph_.tasks[t];
    const Use& output = task.outputs[0];
    if (!through_indices_ && gathers(task)) return false;
    Size visits = 0;  // how often each element would be computed
    bool broadcast = false;
    for (int r : readers_) {
      const Task& reader = graph_.tasks[r];
      if (!runs_program(reader.op()) || (!through_indices_ && reader.op() == Op::Scatter)) return false;
      const View* previous = nullptr;
      for (const Use& input : reader.inputs) {
        if (input.value != output.value || (previous && *previous == input.view)) continue;
        previous = &input.view;
        visits += share(input.view.numel(), output.view.numel());
        broadcast |= input.view.distinct_bytes() < input.view.numel() * item_size(input.view.dtype);
      }
    }

    const int last = readers_.back();
    const Size size = graph_.allocation_of(output.value).bytes;
    Size reads = 0, held = 0;  // as shares of the result's size
    for (const Use& input : task.inputs) {
      const Allocation& allocation = graph_.allocation_of(input.value);
      if (usage_[input.value].overwritten < last) return false;
      reads += share(input.view.indirect ? smaller(allocation.bytes, size) : input.view.distinct_bytes(), size);
      if (!allocation.live && usage_[input.value].last_read < last) held += share(allocation.bytes, size);
    }
    if (usage_.region(t) != usage_.region(last) && held > kSameSize) return false;
    if (!broadcast && visits <= kWhole) return true;
    const int work = work_of(task);
    if (broadcast) return work == 0;
    // Storing costs a write and a read per visit. A narrow result, such as a mask, is cheap to store.
    return reads <= kSameSize && (visits - kWhole) * (reads + work * kWorkCost) <= (kWhole + visits) * kWhole;
  }

  // The reader, with the producer's program in place of each load of its result.
  std::optional<Task> inlined(const Task& producer, const Task& original) const {
    const Use& output = producer.outputs[0];
    std::optional<Task> result;
    while (true) {
      const Task& reader = result ? *result : original;
      const size_t i = std::ranges::find(reader.inputs, output.value, &Use::value) - reader.inputs.begin();
      if (i == reader.inputs.size()) break;
      if (reader.inputs[i].view == output.view) {
        result = splice(producer, reader, false);
      } else {
        Task moved = producer, split = reader;
        if (!align(moved, output.view, split, i)) return {};
        result = splice(moved, split, false);
      }
      if (is_too_large(*result)) return {};
    }
    const auto is_unsafe = [&](const Use& input) { return clashes(graph_, *result, input); };
    if (std::ranges::any_of(result->inputs, is_unsafe)) return {};
    return result;
  }

  // All of them or none: the gain is in not storing the result.
  bool rewrite_readers(const Task& producer) {
    rewritten_.clear();
    for (int r : readers_) {
      std::optional<Task> task = inlined(producer, graph_.tasks[r]);
      if (!task) return false;
      rewritten_.push_back(std::move(*task));
    }
    for (size_t i = 0; i < readers_.size(); ++i) graph_.tasks[readers_[i]] = std::move(rewritten_[i]);
    for (const Use& input : producer.inputs)
      usage_[input.value].last_read = std::max(usage_[input.value].last_read, readers_.back());
    return true;
  }

  Graph& graph_;
  Usage usage_;
  const bool through_indices_;
  std::vector<int> readers_;
  std::vector<Task> rewritten_;
};

}  // namespace

void inline_producers(Graph& graph, bool through_indices) { Inliner(graph, through_indices).run(); }

}  // namespace singa::passes
