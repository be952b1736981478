// Orders of the tasks other than the program's own, which is the `serial` schedule.
#include <queue>

#include "graph/passes/passes.h"

namespace singa::passes {
namespace {

// Which tasks may run, given those that have.
class Frontier {
 public:
  explicit Frontier(const Graph& graph) : successors_(graph.tasks.size()) {
    for (const Indices& before : graph.dependencies()) {
      for (int other : before) successors_[other].push_back(static_cast<int>(waiting_.size()));
      waiting_.push_back(static_cast<int>(before.size()));
    }
  }

  bool ready(int task) const { return waiting_[task] == 0; }

  template <class OnReady>
  void finish(int task, OnReady on_ready) {
    waiting_[task] = -1;
    for (int next : successors_[task]) {
      if (--waiting_[next] == 0) on_ready(next);
    }
  }

 private:
  std::vector<Indices> successors_;
  std::vector<int> waiting_;  // how many dependencies have not run; -1 once the task itself has
};

}  // namespace

// Apache SINGA's order: tasks run in the order in which they became ready.
void order_breadth_first(Graph& graph) {
  Frontier frontier(graph);
  std::vector<int> order;
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    if (frontier.ready(t)) order.push_back(t);
  }
  for (size_t i = 0; i < order.size(); ++i) frontier.finish(order[i], [&](int next) { order.push_back(next); });
  graph.reorder(order);
}

// The program's order, except that a task which frees at least as much as it allocates runs as soon
// as it can. Moving such a task forward never raises the peak, and its inputs are often still in cache.
void order_for_memory(Graph& graph) {
  const int count = static_cast<int>(graph.tasks.size());
  std::vector<Indices> allocations_of(count), users(graph.allocations.size());
  std::vector<int> users_left(graph.allocations.size());
  std::vector<bool> allocated(graph.allocations.size());
  for (int t = 0; t < count; ++t) {
    for (const std::vector<Use>* uses : {&graph.tasks[t].inputs, &graph.tasks[t].outputs}) {
      for (const Use& use : *uses) {
        const int allocation = graph.values[use.value].allocation;
        if (users[allocation].empty()) allocated[allocation] = !graph.allocations[allocation].fresh;
        if (!users[allocation].empty() && users[allocation].back() == t) continue;
        users[allocation].push_back(t);
        allocations_of[t].push_back(allocation);
        ++users_left[allocation];
      }
    }
  }
  const auto growth = [&](int t) {
    int64_t bytes = 0;
    for (int allocation : allocations_of[t]) {
      if (!allocated[allocation]) bytes += graph.allocations[allocation].bytes.example();
      if (users_left[allocation] == 1 && !graph.allocations[allocation].live)
        bytes -= graph.allocations[allocation].bytes.example();
    }
    return bytes;
  };

  Frontier frontier(graph);
  std::vector<int> order;
  std::priority_queue<int, std::vector<int>, std::greater<>> candidates;
  const auto run = [&](int t) {
    order.push_back(t);
    frontier.finish(t, [&](int next) { candidates.push(next); });
    for (int allocation : allocations_of[t]) {
      allocated[allocation] = true;
      if (--users_left[allocation] != 1) continue;
      for (int user : users[allocation]) {
        if (frontier.ready(user)) candidates.push(user);
      }
    }
  };
  for (int t = 0; t < count; ++t) {
    if (frontier.ready(t)) run(t);
    while (!candidates.empty()) {
      const int next = candidates.top();
      candidates.pop();
      if (frontier.ready(next) && growth(next) <= 0) run(next);
    }
  }
  graph.reorder(order);
}

}  // namespace singa::passes
