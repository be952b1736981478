// A large temporary that waits across a peak of memory is dropped before it, and computed again just
// before its next use. In a training step these are the outputs of batch norm, activations and
// residual sums, which all follow from the convolutions' outputs.
//
// It is legal when Maps and layer norms alone lead to the value, from values that nothing overwrites before that use.
// It is done when those are small, or are kept across the peak anyway, and the Maps are cheap. On a GPU, a
// value that a heavy kernel needs in memory is dropped only if making it again reads no more than its own size.
#include "graph/ir/usage.h"
#include "graph/passes/narrow.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

// A graph that needs less than this has nothing worth spending time on.
constexpr int64_t kLeastPeakBytes = 16 << 20;
constexpr int64_t kLeastValueBytes = 64 << 10;
// An input counts as small at this share of the result: statistics, parameters, indices.
constexpr int64_t kSmallShare = 8;
// In additions; an activation with a series in it, and a norm before it.
constexpr int kMostWork = 32;
// Bounds the recursion, and how much of a long chain comes back at once.
constexpr int kDeepestChain = 256;
// A chain of residual sums is needed from its far end. Keeping every link on the way would bring much
// of the memory back at once, and keeping none would take quadratic time.
constexpr int kLinksPerKept = 4;
constexpr size_t kMostPeaks = 32;

class Recomputation {
 public:
  Recomputation(Graph& graph, int cut, const Settings& settings, const Engine& engine, bool is_short)
      : graph_(graph),
        cut_(cut),
        joins_(!is_short),
        saves_traffic_(engine.is_bound_by_traffic() && !is_short),
        least_bytes_(settings.least(kLeastValueBytes)),
        usage_(graph),
        recipes_(graph.values.size()) {
    if (engine.is_bound_by_traffic()) narrow_sources_ = narrowest_sources(graph, usage_, cut);
  }

  void run(bool however_soon) {
    for (int t = static_cast<int>(graph_.tasks.size()); t-- > cut_;) {
      for (const Use& input : graph_.tasks[t].inputs) recipes_[input.value].next_use = t;
    }
    for (const Task& task : std::span(graph_.tasks).first(saves_traffic_ ? cut_ : 0)) {
      // What nothing has read yet is needed right after the cut.
      for (const Use& output : task.outputs) recipes_[output.value].is_unread = true;
      for (const Use& input : task.inputs) {
        recipes_[input.value].is_unread = false;
        recipes_[input.value].is_stored |= !runs_program(task.op());
      }
    }
    bool any = false;
    for (int t = 0; t < cut_; ++t) any |= consider(graph_.tasks[t], however_soon);
    if (!any) return;

    std::vector<Task> later(std::make_move_iterator(graph_.tasks.begin() + cut_),
                            std::make_move_iterator(graph_.tasks.end()));
    graph_.tasks.resize(cut_);
    for (Task& task : later) {
      for (Use& input : task.inputs) {
        if (recipes_[input.value].dropped) input.value = recipes_[input.value].again = rebuild(input.value);
      }
      graph_.tasks.push_back(std::move(task));
    }
  }

 private:
  struct Making {
    int next_use = kNever;  // after the cut
    bool possible = false, dropped = false;
    bool is_stored = false, is_unread = false;  // before the cut, whatever is fused
    int64_t reads = 0;                          // the bytes of the large values that it is made from
    int work = 0, depth = 0;
    int links = 0;          // the dropped values that lead to it, one after the other
    int deadline = kNever;  // the first task that overwrites something it needs
    int again = -1;         // the value that takes its place
  };

  bool is_kept(int value, int64_t result_bytes) const {
    const Allocation& allocation = graph_.allocation_of(value);
    const bool is_source = value < std::ssize(narrow_sources_) && narrow_sources_[value] && !recipes_[value].possible;
    return is_source || recipes_[value].next_use != kNever || allocation.live ||
           allocation.bytes.example() * kSmallShare <= result_bytes;
  }

  bool consider(const Task& task, bool however_soon) {
    // A norm's other outputs are its small statistics.
    if (!has(task.op(), kRecomputable) || (task.op() == Op::Map && task.outputs.size() != 1) ||
        !usage_[task.outputs[0].value].written_once)
      return false;
    const int64_t bytes = graph_.allocation_of(task.outputs[0].value).bytes.example();
    if (bytes < least_bytes_) return false;
    Making& recipe = recipes_[task.outputs[0].value];
    const auto is_large = [&](const Use& input) {
      return graph_.allocation_of(input.value).bytes.example() * kSmallShare > bytes;
    };
    if (!joins_ && std::ranges::count_if(task.inputs, is_large) > 1) return false;
    recipe.work = 1 + work_of(task);
    for (const Use& input : task.inputs) {
      const Making& source = recipes_[input.value];
      recipe.links = std::max(recipe.links, source.links + source.dropped);
      if (is_kept(input.value, bytes)) {
        recipe.deadline = std::min(recipe.deadline, usage_[input.value].overwritten);
        if (is_large(input)) recipe.reads += graph_.allocation_of(input.value).bytes.example();
        if (source.dropped) recipe.depth = std::max(recipe.depth, source.depth + 1);
        continue;
      }
      if (!source.possible) return false;
      recipe.work += source.work;
      recipe.reads += source.reads;
      recipe.deadline = std::min(recipe.deadline, source.deadline);
      recipe.depth = std::max(recipe.depth, source.depth + 1);
    }
    recipe.possible = recipe.work <= kMostWork && recipe.depth <= kDeepestChain;
    if (!recipe.possible || recipe.next_use == kNever || recipe.next_use > recipe.deadline) return false;
    if ((recipe.is_stored || recipe.is_unread) && recipe.reads > bytes) return false;
    return recipe.dropped = however_soon || usage_.region(recipe.next_use) > usage_.region(cut_);
  }

  // Most values on the way are computed anew for each use, so that they do not wait in their turn.
  int rebuild(int value) {
    if (recipes_[value].again >= 0) return recipes_[value].again;
    Task task = graph_.tasks[usage_[value].producer];
    const Size bytes = graph_.allocation_of(value).bytes;
    for (Use& input : task.inputs) {
      if (recipes_[input.value].dropped || !is_kept(input.value, bytes.example())) input.value = rebuild(input.value);
    }
    for (Use& output : task.outputs) output.value = graph_.add_temporary(graph_.allocation_of(output.value).bytes);
    const int again = task.outputs[0].value;
    graph_.tasks.push_back(std::move(task));
    if (recipes_[value].dropped && (recipes_[value].links + 1) % kLinksPerKept == 0) recipes_[value].again = again;
    return again;
  }

  Graph& graph_;
  const int cut_;
  const bool joins_;  // whether a value may be made from two large ones
  const bool saves_traffic_;
  const int64_t least_bytes_;
  const Usage usage_;
  std::vector<bool> narrow_sources_;
  std::vector<Making> recipes_;
};

// The top of each high hill of the profile. Gradient accumulation makes several in one graph.
std::vector<int> peaks_of(const std::vector<Size>& bytes, int64_t least_bytes) {
  const Size top = std::ranges::max(bytes, {}, &Size::example);
  // Only a small graph is guarded, because the plan for a large one serves it too.
  if (top.example() < least_bytes && top < least_bytes) return {};
  const int64_t highest = top.example();
  std::vector<int64_t> profile;
  for (Size each : bytes) profile.push_back(each.example());
  std::vector<int> peaks;
  bool on_hill = false;
  for (int t = 0; t < std::ssize(profile); ++t) {
    if (profile[t] < highest / 3) on_hill = false;
    if (profile[t] < highest / 3 * 2) continue;
    if (!std::exchange(on_hill, true)) peaks.push_back(t);
    if (profile[t] > profile[peaks.back()]) peaks.back() = t;
  }
  return peaks;
}

}  // namespace

void recompute_across(Graph& graph, int cut, const Settings& settings, const Engine& engine) {
  Recomputation(graph, cut, settings, engine, false).run(true);
}

// Where memory is short, the residual sums stay, because they are the best values for budget.cpp to start from.
void recompute_across_peaks(Graph& graph, const Settings& settings, const Engine& engine, bool is_short) {
  if (graph.tasks.empty()) return;
  std::vector<int> peaks =
      peaks_of(memory_profile(graph, [](const Allocation& allocation) { return !allocation.live; }),
               settings.least(kLeastPeakBytes));
  if (peaks.size() > kMostPeaks) return;
  // From the last, so that the positions of the others hold.
  for (auto peak = peaks.rbegin(); peak != peaks.rend(); ++peak)
    Recomputation(graph, *peak, settings, engine, is_short).run(false);
}

}  // namespace singa::passes
