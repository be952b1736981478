// Checks the memory planner's work, as graph/ir/verifier.h does the passes'.
#include <map>

#include "graph/ir/printer.h"
#include "graph/plan/plan.h"

namespace singa {
namespace {

// Follows which allocations have memory as the steps run. Each function returns the fault that it finds, if any.
class Lifetimes {
 public:
  explicit Lifetimes(const Plan& plan) : plan_(plan), states_(plan.graph.allocations.size()) {
    for (int allocation : plan.unused) states_[allocation] = State::Freed;
  }

  // The steps run at the same time.
  const char* run(std::span<const Plan::Step> wave) {
    for (const Plan::Step& step : wave) {
      if (const char* fault = start(step)) return fault;
      for (const Plan::Step& other : wave) {
        if (&other != &step && writes_what_is_used(step, other)) return "a step writes what another of its wave uses";
      }
    }
    for (const Plan::Step& step : wave) {
      in_arena_.erase(step.scratch_offset);
      for (int allocation : step.frees) {
        if (plan_.graph.allocations[allocation].live) return "a live block is freed";
        leave_arena(allocation);
        states_[allocation] = State::Freed;
      }
    }
    return nullptr;
  }

 private:
  enum class State { Unused, InUse, Freed };
  static constexpr int kScratch = -1;

  struct Occupant {
    int allocation;
    int64_t end;
  };

  static bool writes_what_is_used(const Plan::Step& step, const Plan::Step& other) {
    const auto is_used = [&](int allocation) {
      return std::ranges::count(other.inputs, allocation, &Plan::Access::allocation) > 0 ||
             std::ranges::count(other.outputs, allocation, &Plan::Access::allocation) > 0;
    };
    return std::ranges::any_of(step.outputs,
                               [&](const Plan::Access& out) { return is_used(out.allocation) || is_used(out.reuses); });
  }

  const char* start(const Plan::Step& step) {
    for (const Plan::Access& input : step.inputs) {
      if (const char* fault = use(input.allocation)) return fault;
    }
    for (const Plan::Access& output : step.outputs) {
      if (output.reuses >= 0) {
        if (std::ranges::count(step.frees, output.reuses) == 0) return "an output takes memory that is still needed";
        leave_arena(output.reuses);
      }
      if (const char* fault = use(output.allocation)) return fault;
    }
    return step.scratch_offset < 0 ? nullptr : occupy(kScratch, step.scratch_offset, step.scratch_bytes);
  }

  const char* use(int allocation) {
    const State before = std::exchange(states_[allocation], State::InUse);
    if (before == State::Freed) return "an allocation is used after it was freed";
    const int64_t begin = plan_.arena_offsets[allocation];
    if (before == State::InUse || begin < 0) return nullptr;
    if (plan_.graph.allocations[allocation].live) return "a live block lies in the arena";
    return occupy(allocation, begin, plan_.graph.allocations[allocation].bytes);
  }

  const char* occupy(int allocation, int64_t begin, int64_t bytes) {
    const int64_t end = begin + bytes;
    if (end > plan_.arena_bytes) return "an allocation reaches past the arena";
    const auto next = in_arena_.lower_bound(end);
    if (next != in_arena_.begin() && std::prev(next)->second.end > begin) return "two allocations overlap in the arena";
    in_arena_[begin] = {allocation, end};
    return nullptr;
  }

  void leave_arena(int allocation) {
    const auto found = in_arena_.find(plan_.arena_offsets[allocation]);
    if (found != in_arena_.end() && found->second.allocation == allocation) in_arena_.erase(found);
  }

  const Plan& plan_;
  std::vector<State> states_;
  std::map<int64_t, Occupant> in_arena_;  // by offset
};

}  // namespace

void verify_plan(const Plan& plan) {
  Lifetimes lifetimes(plan);
  for (size_t s = 0; s < plan.steps.size(); s += plan.steps[s].wave_length) {
    if (const char* fault = lifetimes.run(std::span(plan.steps).subspan(s, plan.steps[s].wave_length))) {
      throw Error(Error::Kind::Runtime,
                  std::string("singa's plan is wrong: ") + fault + ", at\n" + to_text(plan.graph, plan.graph.tasks[s]));
    }
  }
}

}  // namespace singa
