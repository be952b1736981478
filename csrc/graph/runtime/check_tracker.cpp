#include "graph/runtime/check_tracker.h"

#include "graph/ir/program.h"

namespace singa {

CheckTracker::CheckTracker(const Plan& plan, const Batch& batch)
    : plan_(plan), batch_(batch), dependences_(plan.graph.allocations.size()) {
  size_t most_outputs = 0;
  for (const Plan::Step& step : plan.steps) most_outputs = std::max(most_outputs, step.outputs.size());
  of_outputs_.reserve(most_outputs);
  if (!open_checks::any()) return;
  for (size_t slot = 0; slot < batch.slots.size(); ++slot)
    dependences_[slot] = open_checks::take(batch.slots[slot].block);
}

CheckSet CheckTracker::kept_through(int allocation) const {
  const Allocation& found = plan_.graph.allocations[allocation];
  if (!found.live || found.slot < 0) return 0;
  const Batch::Slot& slot = batch_.slots[found.slot];
  return slot.block->written ? open_checks::after(slot.first_write) & ~dependences_[allocation].lost : 0;
}

std::optional<CheckSet> CheckTracker::guard_for(size_t number, const Engine& engine) noexcept try {
  const Task& task = plan_.graph.tasks[number];
  const Plan::Step& step = plan_.steps[number];
  of_outputs_.assign(step.outputs.size(), {});
  if (!open_checks::any()) return 0;
  // No collective starts after a failure.
  if (task.op() == Op::Collective || (step.kernel && can_fail(task.op()) && open_checks::is_full())) return {};

  // A failure cancels its thread's later updates, whatever they read.
  const int update = step.last_update;
  const CheckSet cancelling =
      update < 0 ? 0 : open_checks::before(batch_.sequence(update), batch_.nodes[update].thread);
  CheckSet all = cancelling;
  for (const Plan::Access& input : step.inputs) all |= dependences_[input.allocation].all;
  if (!all) return 0;
  if (!step.kernel) return {};

  for (open_checks::Dependence& output : of_outputs_) output.all = step.outputs.size() == 1 ? all : cancelling;
  for (CheckSet rest = step.outputs.size() == 1 ? 0 : all & ~cancelling; rest;) {
    // The checks that reach the same inputs as the first one left are followed through the program together.
    const CheckSet first = rest & -rest;
    CheckSet alike = rest;
    Flags inputs;
    for (const Plan::Access& input : step.inputs) {
      const CheckSet own = dependences_[input.allocation].all;
      inputs.push_back((own & first) != 0);
      alike &= own & first ? own : ~own;
    }
    const Flags reached = outputs_reached(task, inputs);
    for (size_t o = 0; o < of_outputs_.size(); ++o) of_outputs_[o].all |= reached[o] ? alike : 0;
    rest &= ~alike;
  }

  CheckSet guard = 0;
  for (size_t o = 0; o < of_outputs_.size(); ++o) {
    const CheckSet kept = of_outputs_[o].all & kept_through(step.outputs[o].allocation);
    of_outputs_[o].lost = of_outputs_[o].all & ~kept;
    guard |= kept;
  }
  // A guard stops the whole kernel, so no output may be needed after a failure that trips it.
  const auto is_needed = [&](const open_checks::Dependence& output) { return (guard & ~output.all) != 0; };
  if (guard && (!engine.can_guard(task) || std::ranges::any_of(of_outputs_, is_needed))) return {};
  open_checks::note_guarded(guard);
  return guard;
} catch (const std::bad_alloc&) {
  return {};
}

void CheckTracker::note_launch(size_t number, const Plan::Step& step) noexcept {
  const Task& task = plan_.graph.tasks[number];
  CheckSet own = 0;
  if (step.kernel && can_fail(task.op())) {
    own = CheckSet{1} << open_checks::next_number();
    open_checks::open(batch_.nodes[task.node].name, batch_.sequence(task.node), batch_.nodes[task.node].thread);
  }
  for (size_t o = 0; o < step.outputs.size(); ++o) {
    open_checks::Dependence& dependence = dependences_[step.outputs[o].allocation];
    if (!step.outputs[o].partial) dependence = {};
    dependence.all |= of_outputs_[o].all | own;
    dependence.lost |= of_outputs_[o].lost | own;
  }
}

bool CheckTracker::defers_on_guarded_value() const {
  const auto is_guarded = [&](const Use& input) {
    const open_checks::Dependence& dependence = dependences_[plan_.graph.values[input.value].allocation];
    return dependence.all != dependence.lost;
  };
  return std::ranges::any_of(plan_.graph.deferred,
                             [&](const Task& task) { return std::ranges::any_of(task.inputs, is_guarded); });
}

void CheckTracker::settle(Outcome& outcome, FunctionRef<void(int, const FailureRef&, bool)> mark) noexcept {
  const open_checks::Verdict verdict = open_checks::settle(outcome);
  for (int allocation = 0; allocation < std::ssize(dependences_); ++allocation) {
    const auto [all, lost] = std::exchange(dependences_[allocation], {});
    if (all & verdict.failed) mark(allocation, verdict.earliest_of(all), (lost & verdict.failed) != 0);
  }
  std::ranges::fill(of_outputs_, open_checks::Dependence());
}

void CheckTracker::hand_back(const std::vector<BlockRef>& blocks) const {
  for (size_t allocation = 0; allocation < blocks.size(); ++allocation) {
    if (blocks[allocation] && dependences_[allocation].all)
      open_checks::give(blocks[allocation], dependences_[allocation]);
  }
}

}  // namespace singa
