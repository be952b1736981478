#include "graph/passes/pairing.h"

#include <numeric>

#include "graph/ir/usage.h"

namespace singa::passes {
namespace {

class Pairing {
 public:
  Pairing(Graph& graph, const Join& join, bool lifts_sums)
      : graph_(graph),
        join_(join),
        lifts_sums_(lifts_sums),
        usage_(graph),
        before_(graph.dependencies()),
        home_(before_.size()),
        followed_(before_.size()) {
    std::iota(home_.begin(), home_.end(), 0);
  }

  void run() {
    for (int t = 0; t < std::ssize(graph_.tasks); ++t) {
      while (runs_program(graph_.tasks[t].op()) && home_[t] == t && join_one(t)) {
      }
      for (int other : before_[home_[t]]) {
        if (home(other) != home_[t]) followed_[home(other)] = true;
      }
    }
    graph_.drop_emptied();
  }

 private:
  // Where a task's work is now.
  int home(int task) {
    while (home_[task] != task) task = home_[task] = home_[home_[task]];
    return task;
  }

  bool may_lift(const Task& task) const {
    const auto stores_whole = [](const Instruction& each) {
      return each.kind == Instruction::Kind::Store && !each.reduces();
    };
    return lifts_sums_ && task.op() == Op::Reduce && std::ranges::none_of(task.operation.program, stores_whole);
  }

  bool join_one(int t) {
    int latest = -1;
    for (int other : before_[t]) {
      if (home(other) != t) latest = std::max(latest, home(other));
    }
    // Moving down first: once the reader has moved up, it takes no more producers.
    for (const bool down : {true, false}) {
      const std::vector<Use>& inputs = graph_.tasks[t].inputs;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const int original = usage_[inputs[i].value].producer;
        if (original < 0) continue;
        const int producer = home(original);
        const bool is_near = usage_.region(producer) == usage_.region(t) || (!down && may_lift(graph_.tasks[t]));
        if (!is_near || followed_[producer] == down || (!down && producer != latest)) continue;
        std::optional<Task> joined = join_(graph_.tasks[producer], graph_.tasks[t], i);
        if (!joined) continue;
        const int to = down ? t : producer, from = down ? producer : t;
        graph_.tasks[to] = std::move(*joined);
        graph_.tasks[from].outputs.clear();
        home_[from] = to;
        before_[to].append(before_[from].begin(), before_[from].end());
        return true;
      }
    }
    return false;
  }

  Graph& graph_;
  const Join& join_;
  const bool lifts_sums_;
  const Usage usage_;
  std::vector<Indices> before_;
  std::vector<int> home_;
  std::vector<bool> followed_;  // a task that has been placed depends on it
};

}  // namespace

void join_pairs(Graph& graph, const Join& join, bool lifts_sums) { Pairing(graph, join, lifts_sums).run(); }

}  // namespace singa::passes
