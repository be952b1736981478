// Orders of the tasks other than the program's own, which is the `serial` schedule.
#include <queue>

#include "graph/passes/passes.h"

namespace singa {
namespace {

// Which tasks may run, given those that have.
class Frontier {
 public:
  explicit Frontier(const Graph& graph) : successors_(graph.tasks.size()) {
    for (const Numbers& before : graph.dependencies()) {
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
  std::vector<Numbers> successors_;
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
  std::vector<Numbers> places_of(count), users(graph.places.size());
  std::vector<int> users_left(graph.places.size());
  std::vector<bool> allocated(graph.places.size());
  for (int t = 0; t < count; ++t) {
    for (const std::vector<Use>* uses : {&graph.tasks[t].inputs, &graph.tasks[t].outputs}) {
      for (const Use& use : *uses) {
        const int place = graph.values[use.value].place;
        if (users[place].empty()) allocated[place] = !graph.places[place].fresh;
        if (!users[place].empty() && users[place].back() == t) continue;
        users[place].push_back(t);
        places_of[t].push_back(place);
        ++users_left[place];
      }
    }
  }
  const auto growth = [&](int t) {
    int64_t bytes = 0;
    for (int place : places_of[t]) {
      if (!allocated[place]) bytes += graph.places[place].bytes;
      if (users_left[place] == 1 && !graph.places[place].live) bytes -= graph.places[place].bytes;
    }
    return bytes;
  };

  Frontier frontier(graph);
  std::vector<int> order;
  std::priority_queue<int, std::vector<int>, std::greater<>> candidates;
  const auto run = [&](int t) {
    order.push_back(t);
    frontier.finish(t, [&](int next) { candidates.push(next); });
    for (int place : places_of[t]) {
      allocated[place] = true;
      if (--users_left[place] != 1) continue;
      for (int user : users[place]) {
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

}  // namespace singa
