// Finds waves: consecutive steps that run side by side, each on one thread.
//
// It is legal when none of them can raise, and none writes memory that another uses. It is done when each is too small
// to share among the threads, and together they repay waking one.
#include "graph/ir/program.h"
#include "graph/plan/plan.h"

namespace singa {
namespace {

// In estimated nanoseconds.
constexpr int64_t kLeastWave = 12'000;

// The allocations that the steps from `first` on use.
class Footprint {
 public:
  explicit Footprint(const Plan& plan) : read_(plan.graph.allocations.size(), -1), written_(read_) {}

  bool conflicts(const Plan::Step& step, int first) const {
    const auto is_used = [&](int a) { return a >= 0 && std::max(read_[a], written_[a]) >= first; };
    return std::ranges::any_of(step.inputs, [&](const Plan::Access& in) { return written_[in.allocation] >= first; }) ||
           std::ranges::any_of(step.outputs,
                               [&](const Plan::Access& out) { return is_used(out.allocation) || is_used(out.reuses); });
  }

  void add(const Plan::Step& step, int number) {
    for (const Plan::Access& input : step.inputs) read_[input.allocation] = number;
    for (const Plan::Access& output : step.outputs) written_[output.allocation] = number;
  }

 private:
  std::vector<int> read_, written_;  // by which step last
};

}  // namespace

void find_waves(Plan& plan, const Settings& settings) {
  const int count = static_cast<int>(plan.steps.size());
  const auto is_small = [&](int t) {
    const Plan::Step& step = plan.steps[t];
    return !can_fail(plan.graph.tasks[t].op()) && !step.takes_spaced_rows && step.nanoseconds <= kLargestStepOfWave &&
           step.inputs.size() + step.outputs.size() <= kMaxOperands;
  };
  Footprint footprint(plan);
  for (int first = 0, end; first < count; first = std::max(end, first + 1)) {
    const bool updates = plan.steps[first].last_update >= 0;
    int64_t total = 0;
    for (end = first; end < count && end - first < kLongestWave && is_small(end); ++end) {
      const Plan::Step& step = plan.steps[end];
      // A failure in another step must be known before a parameter is updated.
      if ((step.last_update >= 0) != updates || footprint.conflicts(step, first)) break;
      footprint.add(step, end);
      total += step.nanoseconds;
    }
    if (end - first > 1 && total >= settings.least(kLeastWave)) plan.steps[first].wave_length = end - first;
  }
}

}  // namespace singa
