// Makes a graph fit the memory that it has, by dropping temporaries and making them again: convolutions, products and
// attention too. It walks the tasks in order. Whenever the next would not fit, it drops the value that frees the most
// bytes for the longest, at the least cost. That cost includes the neighbours that are gone already, which spaces the
// kept values evenly (Kirisame et al., 2021).
//
// Dropping a value is legal when its recipe can still be run at its last use: each of the inputs is then either there,
// and not yet overwritten, or can be made again in its turn. A repeated task has the same scalars, so it draws the same
// numbers, and it has only the outputs that are wanted, so it updates no statistics.
#include <numeric>
#include <optional>

#include "graph/ir/cost.h"
#include "graph/ir/program.h"
#include "graph/passes/passes.h"
#include "graph/passes/recipes.h"

namespace singa::passes {
namespace {

// The smallest temporaries, up to this share of all of them, are kept for as long as a repeat may need them. They are
// the statistics, the offsets and the like, which would cost a whole pass to make again.
constexpr int64_t kKeptShare = 256;
// A graph is given up once its repeats cost this many times what it does.
constexpr int64_t kMostRepeats = 12;
// These three bound the time and the stack that planning takes.
constexpr size_t kMostCandidates = 64, kMostWithoutSampling = 192;
constexpr int kMostNeighbours = 192, kDeepest = 2000;

// What the walks need of an allocation, and of a task.
struct Held {
  int64_t bytes = 0;
  Indices uses;     // the tasks, in order
  Indices sources;  // the allocations that its recipe reads, the oldest first
  Indices made;     // the allocations whose recipes read it
  int64_t cost = 0;
  int deadline = -1;  // the last task before which its recipe can run
  bool stays = false;
};

// An output, and an input whose memory it can take.
struct InPlace {
  int output, input;
};

struct Work {
  Indices inputs{}, outputs{};  // allocations
  int64_t start = 0, cost = 0, scratch = 0;
  SmallVector<InPlace, 2> in_place{};
};

class Facts {
 public:
  Facts(const Graph& graph, const Batch& batch, const Engine& engine)
      : recipes(recipes_of(graph, graph.tasks, batch)), held(graph.allocations.size()) {
    for (size_t a = 0; a < held.size(); ++a) {
      held[a].bytes = graph.allocations[a].bytes.example();
      held[a].stays = graph.allocations[a].live;
      is_fresh.push_back(graph.allocations[a].fresh);
    }
    for (const Task& task : graph.tasks) add(graph, task, batch, engine);
    keep_smallest();
    find_deadlines(graph);
  }

  const std::vector<Recipe> recipes;
  std::vector<Held> held;
  std::vector<Work> work;
  std::vector<bool> is_fresh;
  int64_t total_cost = 0;

 private:
  void add(const Graph& graph, const Task& task, const Batch& batch, const Engine& engine) {
    constexpr int64_t kBytesPerNanosecond = 16;
    const singa::Task example = example_of(task);
    const auto allocation = [&](const auto& use) { return graph.values[use.value].allocation; };
    Work made{.start = total_cost,
              .cost = estimated_nanoseconds(example),
              .scratch = engine.most_scratch(example, batch.threads)};
    for (const auto& [uses, list] :
         {std::pair(&example.inputs, &made.inputs), std::pair(&example.outputs, &made.outputs)}) {
      for (const singa::Use& use : *uses) {
        list->push_back(allocation(use));
        made.cost += std::min(use.view.distinct_bytes(), held[allocation(use)].bytes) / kBytesPerNanosecond;
        Indices& tasks = held[allocation(use)].uses;
        if (tasks.empty() || tasks.back() != std::ssize(work)) tasks.push_back(work.size());
      }
      list->sort_unique();
    }
    for (size_t o = 0; has(task.op(), kInPlace) && o < task.outputs.size(); ++o) {
      const singa::Use& output = example.outputs[o];
      if (is_reduced(example, o) || graph.values[output.value].base >= 0) continue;
      for (int input : made.inputs) {
        const auto is_aligned = [&](const singa::Use& use) {
          return allocation(use) != input || use.view == output.view;
        };
        if (held[input].bytes == held[allocation(output)].bytes && std::ranges::all_of(example.inputs, is_aligned))
          made.in_place.push_back({allocation(output), input});
      }
    }
    total_cost += made.cost;
    work.push_back(std::move(made));
  }

  void keep_smallest() {
    std::vector<Held*> temporaries;
    int64_t allowance = 0;
    for (Held& each : held) {
      if (each.stays || each.uses.empty()) continue;
      temporaries.push_back(&each);
      allowance += each.bytes;
    }
    std::ranges::stable_sort(temporaries, {}, &Held::bytes);
    allowance = std::min(allowance / kKeptShare, temporaries.empty() ? 0 : temporaries.back()->bytes / 4);
    for (Held* each : temporaries) each->stays = (allowance -= each->bytes) >= 0;
  }

  void find_deadlines(const Graph& graph) {
    const Usage usage(graph);
    for (int t = 0; t < std::ssize(work); ++t) {
      for (int a : work[t].outputs) {
        if (!recipes[a].is_repeatable || held[a].stays || recipes[a].writers.back() != t) continue;
        held[a].deadline = kNever;
        for (int writer : recipes[a].writers) {
          held[a].cost += work[writer].cost;
          for (const Use& input : graph.tasks[writer].inputs) {
            const int source = graph.values[input.value].allocation;
            const int there_until =
                held[source].stays ? kNever : std::max(recipes[source].last_use, held[source].deadline);
            held[a].deadline = std::min({held[a].deadline, there_until, usage[input.value].overwritten});
            if (!held[source].stays) held[a].sources.push_back(source);
          }
        }
        held[a].sources.sort_unique();
        std::ranges::stable_sort(held[a].sources, {}, [&](int source) { return held[source].uses[0]; });
        for (int source : held[a].sources) held[source].made.push_back(a);
      }
    }
  }
};

// One walk through the graph, within a bound on how far the memory may rise.
class Walk {
 public:
  // A task to run, and the allocation that it is repeated for, or -1.
  using Step = std::pair<int, int>;

  Walk(const Facts& facts, int64_t room) : facts_(facts), room_(room), states_(facts.held.size()) {
    for (size_t a = 0; a < states_.size(); ++a) {
      states_[a].is_there = !facts.is_fresh[a];
      if (states_[a].is_there && facts.held[a].uses.empty() && !facts.held[a].stays) rise_ -= facts.held[a].bytes;
    }
  }

  bool fits() {
    for (; now_ < std::ssize(facts_.work); ++now_) {
      const Work& work = facts_.work[now_];
      Indices needed = work.inputs;
      for (int output : work.outputs) {
        if (facts_.held[output].uses[0] < now_) needed.push_back(output);
      }
      std::ranges::stable_sort(needed, {}, [&](int a) { return facts_.held[a].uses[0]; });
      if (!fetch(needed, 0)) return false;
      for (const Indices* list : {&work.inputs, &work.outputs}) {
        for (int a : *list) states_[a].next += next_use(a) == now_;
      }
      if (!run(now_, -1, needed)) return false;
    }
    return true;
  }

  std::vector<Step> steps;

 private:
  struct State {
    bool is_there = false;
    int locks = 0;    // by the tasks that are about to read it
    int awaited = 0;  // by those that still have to fetch it
    size_t next = 0;  // of its uses
    int place = -1;   // among the candidates
    int visited = -1;
  };

  int next_use(int a) const {
    const Indices& uses = facts_.held[a].uses;
    return states_[a].next < uses.size() ? uses[states_[a].next] : kNever;
  }

  bool is_done_with(int a) const {
    return !facts_.held[a].stays && next_use(a) == kNever && states_[a].locks == 0 && states_[a].awaited == 0;
  }

  // Leaves each of them there, and locked. The oldest come first, so that little is locked while a long chain is made.
  bool fetch(const Indices& allocations, int depth) {
    for (int a : allocations) ++states_[a].awaited;
    for (int a : allocations) {
      if (!states_[a].is_there && !make_again(a, depth)) return false;
      --states_[a].awaited;
      ++states_[a].locks;
    }
    return true;
  }

  bool make_again(int a, int depth) {
    const Held& held = facts_.held[a];
    // Memory that nothing has written is read as it is.
    if (facts_.recipes[a].writers.empty() || facts_.recipes[a].writers[0] >= now_) {
      if (!make_room(held.bytes)) return false;
      put(a);
      return true;
    }
    if (depth > kDeepest || (repeated_ += held.cost) > kMostRepeats * facts_.total_cost) return false;
    const Indices& writers = facts_.recipes[a].writers;
    for (int writer : writers) {
      Indices needed;
      for (int source : held.sources) {
        if (std::ranges::binary_search(facts_.work[writer].inputs, source)) needed.push_back(source);
      }
      if (!fetch(needed, depth + 1) || !run(writer, a, needed)) return false;
      if (writer == writers[0]) ++states_[a].locks;
    }
    --states_[a].locks;
    return true;
  }

  // A repeat keeps only `wanted`, but a kernel without a program needs memory for all of its outputs.
  bool run(int t, int wanted, const Indices& locked) {
    const Work& work = facts_.work[t];
    Indices taken;
    int64_t more = work.scratch;
    for (int output : work.outputs) {
      if (wanted < 0 || output == wanted ? states_[output].is_there
                                         : !work.in_place.empty() && facts_.held[output].stays)
        continue;
      const auto can_take = [&](const InPlace& pair) {
        const State& input = states_[pair.input];
        return pair.output == output && !facts_.held[pair.input].stays && next_use(pair.input) == kNever &&
               input.locks == 1 && input.awaited == 0 && std::ranges::count(taken, pair.input) == 0;
      };
      const auto found = std::ranges::find_if(work.in_place, can_take);
      found != work.in_place.end() ? taken.push_back(found->input) : void(more += facts_.held[output].bytes);
    }
    if (!make_room(more)) return false;
    steps.emplace_back(t, wanted);
    for (int output : work.outputs) {
      if ((wanted < 0 || output == wanted) && !states_[output].is_there) put(output);
    }
    for (int a : locked) --states_[a].locks;
    for (const Indices* list : {&locked, &work.outputs}) {
      for (int a : *list) {
        if (states_[a].is_there && is_done_with(a)) drop(a);
      }
    }
    return true;
  }

  void put(int a) {
    states_[a].is_there = true;
    rise_ += facts_.held[a].bytes;
    if (facts_.held[a].deadline < facts_.recipes[a].last_use) return;
    states_[a].place = static_cast<int>(candidates_.size());
    candidates_.push_back(a);
  }

  void drop(int a) {
    states_[a].is_there = false;
    rise_ -= facts_.held[a].bytes;
    const int place = std::exchange(states_[a].place, -1);
    if (place < 0) return;
    const int last = candidates_.back();
    candidates_.pop_back();
    if (last != a) states_[candidates_[place] = last].place = place;
  }

  bool make_room(int64_t bytes) {
    while (rise_ + bytes > room_) {
      int best = -1;
      double highest = -1;
      const size_t count = candidates_.size(), most = count <= kMostWithoutSampling ? count : kMostCandidates;
      for (size_t tried = 0, weighed = 0; tried < count && weighed < most; ++tried) {
        const int a = candidates_[cursor_++ % count];
        if (states_[a].locks > 0 || facts_.recipes[a].writers.back() >= now_) continue;
        ++weighed;
        const int next = states_[a].awaited > 0 ? now_ : next_use(a);
        const double gain =
            static_cast<double>(facts_.held[a].bytes) * (facts_.work[next].start - facts_.work[now_].start + 1);
        // Its own cost alone often shows that it cannot be the best.
        if (gain <= highest * facts_.held[a].cost) continue;
        if (const double worth = gain / cost_of_dropping(a); worth > highest) {
          highest = worth;
          best = a;
        }
      }
      if (best < 0) return false;
      drop(best);
    }
    return true;
  }

  // Its own cost, that of what is gone and leads to it, and that of what is gone, is still wanted, and comes from it.
  double cost_of_dropping(int a) {
    ++visit_;
    double cost = facts_.held[a].cost;
    int seen = 0;
    for (const auto neighbours : {&Held::sources, &Held::made}) {
      for (waiting_.assign(1, a); !waiting_.empty();) {
        const Indices& others = facts_.held[waiting_.back()].*neighbours;
        waiting_.pop_back();
        for (int other : others) {
          State& state = states_[other];
          if (state.is_there || state.next == 0 || std::exchange(state.visited, visit_) == visit_) continue;
          if (++seen > kMostNeighbours) return 2 * cost;
          if (neighbours == &Held::sources || !is_done_with(other)) cost += facts_.held[other].cost;
          waiting_.push_back(other);
        }
      }
    }
    return cost;
  }

  const Facts& facts_;
  const int64_t room_;
  std::vector<State> states_;
  std::vector<int> candidates_, waiting_;
  int now_ = 0, visit_ = 0;
  size_t cursor_ = 0;
  int64_t rise_ = 0, repeated_ = 0;
};

void follow(Graph& graph, const Facts& facts, const std::vector<Walk::Step>& steps) {
  const std::vector<Task> tasks = std::exchange(graph.tasks, {});
  std::vector<int> again(facts.held.size(), -1);  // the value that stands for each allocation's own
  for (const auto& [t, wanted] : steps) {
    if (wanted >= 0 && t == facts.recipes[wanted].writers[0]) again[wanted] = -1;
    Task task = wanted < 0 ? tasks[t] : repeat_writer(graph, tasks[t], wanted, again[wanted]);
    for (Use& input : task.inputs) {
      if (const int value = again[graph.values[input.value].allocation]; value >= 0) input.value = value;
    }
    graph.tasks.push_back(std::move(task));
  }
}

}  // namespace

int64_t fit_memory(Graph& graph, const Batch& batch, const Engine& engine, int64_t room) {
  const Facts facts(graph, batch, engine);
  const auto steps_within = [&](int64_t bound) {
    Walk walk(facts, bound);
    return walk.fits() ? std::optional(std::move(walk.steps)) : std::nullopt;
  };
  std::optional<std::vector<Walk::Step>> steps = steps_within(room);
  if (!steps) {
    // The search does not depend on `room`, so the least that it reports is found again when that is given.
    constexpr int64_t kPrecision = 64;
    int64_t too_little = 0, enough = 1;
    for (const Held& held : facts.held) enough += held.bytes;
    for (const Work& work : facts.work) enough += work.scratch;
    while (enough - too_little > enough / kPrecision + 1) {
      const int64_t bound = too_little == 0 ? enough / 4 : std::midpoint(too_little, enough);
      auto found = steps_within(bound);
      (found ? enough : too_little) = std::max<int64_t>(bound, 1);
      if (found) steps = std::move(found);
    }
    room = enough;
  }
  if (steps) follow(graph, facts, *steps);
  return room;
}

}  // namespace singa::passes
