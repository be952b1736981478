// Follows the open checks (see open_checks.h) through the steps of one batch.
#pragma once

#include "graph/runtime/open_checks.h"

namespace singa {

class CheckTracker {
 public:
  CheckTracker(const Plan& plan, const Batch& batch);

  // Looks at the next step, and returns the checks that must guard it. No value means that they must be settled first.
  std::optional<CheckSet> guard_for(size_t step, const Engine& engine) noexcept;
  // The step that was last looked at has been launched. After a failure, that may be only a part of it.
  void note_launch(size_t number, const Plan::Step& step) noexcept;
  // Whether work that the batch defers would later read a value which a failure had left out of date.
  bool defers_on_guarded_value() const;

  // Calls `mark(allocation, failure, is_lost)` for each allocation that depends on a failed check.
  void settle(Outcome& outcome, FunctionRef<void(int, const FailureRef&, bool)> mark) noexcept;
  // At the batch's end. `blocks` has the block of each allocation, or null.
  void hand_back(const std::vector<BlockRef>& blocks) const;

 private:
  // The checks after whose failure the allocation must hold what it holds now.
  CheckSet kept_through(int allocation) const;

  const Plan& plan_;
  const Batch& batch_;
  std::vector<open_checks::Dependence> dependences_;  // of each allocation
  std::vector<open_checks::Dependence> of_outputs_;   // of the step that was last looked at
};

}  // namespace singa
