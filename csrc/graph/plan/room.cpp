#include "graph/plan/room.h"

#include <map>

namespace singa {
namespace {

// The allocations that are `early` get their memory before the first step.
int64_t highest_rise(const Plan& plan, const std::vector<int64_t>& scratch, bool with_arena,
                     const std::vector<int>& early = {}) {
  const std::vector<Allocation>& allocations = plan.graph.allocations;
  std::vector<int64_t> held(allocations.size(), -1);  // outside the arena; -1 for no memory
  for (size_t a = 0; a < held.size(); ++a) {
    if (!allocations[a].fresh) held[a] = allocations[a].bytes;
  }
  int64_t rise = with_arena ? plan.arena_bytes : 0;
  const auto allocate = [&](int a) {
    if (held[a] < 0) rise += held[a] = with_arena && plan.arena_offsets[a] >= 0 ? 0 : allocations[a].bytes;
  };
  const auto release = [&](int a) { rise -= std::max<int64_t>(0, std::exchange(held[a], -1)); };
  std::ranges::for_each(plan.unused, release);
  std::ranges::for_each(early, allocate);
  int64_t highest = rise;
  for (size_t first = 0; first < plan.steps.size(); first += plan.steps[first].wave_length) {
    const std::span wave(&plan.steps[first], plan.steps[first].wave_length);
    int64_t for_scratch = 0;
    for (const Plan::Step& step : wave) {
      for (const Plan::Access& input : step.inputs) allocate(input.allocation);
      for (const Plan::Access& output : step.outputs) {
        if (output.reuses >= 0 && held[output.allocation] < 0) std::swap(held[output.allocation], held[output.reuses]);
        allocate(output.allocation);
      }
      if (!with_arena || step.scratch_offset < 0) for_scratch += scratch[&step - plan.steps.data()];
    }
    highest = std::max(highest, rise + for_scratch);
    for (const Plan::Step& step : wave) std::ranges::for_each(step.frees, release);
  }
  return highest;
}

}  // namespace

Rise rise_of(const Plan& plan, const Engine& engine, int threads) {
  std::vector<int64_t> scratch;
  scratch.reserve(plan.steps.size());
  for (const Task& task : plan.graph.tasks)
    scratch.push_back(is_host_call(task.op()) ? 0 : engine.most_scratch(task, threads));
  return {highest_rise(plan, scratch, true), highest_rise(plan, scratch, false)};
}

std::string describe_shortage(const Plan& plan, const Batch& batch, int64_t room) {
  constexpr size_t kNamed = 3;
  const Graph& graph = plan.graph;
  // The state that an optimizer makes in its first step is there from the start of the next.
  std::vector<int> new_state;
  std::map<std::pair<int64_t, std::string>, int, std::greater<>> largest;
  for (size_t t = 0; t < graph.tasks.size(); ++t) {
    for (const Use& output : graph.tasks[t].outputs) {
      const Allocation& allocation = graph.allocation_of(output.value);
      if (plan.steps[t].last_update >= 0 && allocation.live && allocation.fresh)
        new_state.push_back(graph.values[output.value].allocation);
      std::string shape;
      for (int64_t size : output.view.sizes) shape += (shape.empty() ? "" : "x") + std::to_string(size);
      largest.try_emplace({allocation.bytes, shape + " " + dtype_name(output.view.dtype)}, graph.tasks[t].node);
    }
  }
  const int64_t held = memory_stats().allocated;
  const std::vector<int64_t> none(plan.steps.size());
  const int64_t least = held + room + highest_rise(plan, none, false, new_state) - highest_rise(plan, none, false);
  const int64_t unit = least < 16 << 20 ? 1 << 10 : 1 << 20;
  std::string text = " Even with recomputation, this work needs a memory budget of " +
                     std::to_string(ceil_div(least, unit)) + (unit == 1 << 20 ? " MiB" : " KiB") + ", of which " +
                     readable_bytes(held) + " is held by earlier tensors. Its largest values are";
  size_t named = 0;
  for (auto value = largest.begin(); value != largest.end() && named < kNamed; ++value) {
    text += (named++ == 0 ? " " : ", ") + readable_bytes(value->first.first) + " (" + value->first.second + " from " +
            batch.nodes[value->second].name + ")";
  }
  return text + ".";
}

}  // namespace singa
