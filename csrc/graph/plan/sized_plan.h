// A plan, with what it takes to give it the sizes of another batch of the same structure.
#pragma once

#include <optional>

#include "graph/passes/passes.h"
#include "graph/plan/room.h"
#include "graph/runtime/caches.h"

namespace singa {

// For each of a batch's sizes, the position of the first that always equals it, or kFixed if it never changes.
using Symbols = std::vector<int>;
constexpr int kFixed = -1;

class SizedPlan {
 public:
  // With no symbols, all sizes are fixed.
  SizedPlan(const Batch& batch, Symbols symbols, const Settings& settings, const Engine& engine);

  // Whether the plan serves the batch as it is.
  bool is_bound_to(const Batch& batch) const;
  // Gives the plan the batch's sizes, if the passes would have done the same for them. No pass runs.
  bool bind(const Batch& batch, const Settings& settings, const Engine& engine);
  // Whether, at its present sizes, it is the right plan for the memory that the batch has.
  bool suits_room(const Batch& batch, const Settings& settings, const Engine& engine);
  // A copy that keeps the present sizes.
  SizedPlan fixed_copy() const;
  bool has_symbols() const { return !symbols_.empty(); }
  int64_t bytes() const { return bytes_; }

  Plan plan;

 private:
  SizedPlan() = default;

  void make(const Batch& batch, const Settings& settings, const Engine& engine, passes::MemoryNeed need);
  bool fits(const Batch& batch, const Engine& engine);
  void note_varying(passes::Graph& graph);
  bool assumptions_hold(const Batch& batch) const;
  bool follows_symbols(const Batch& batch) const;

  std::vector<int64_t> sizes_, sized_attributes_;  // of the batch that it was last bound to
  bool is_whole_ = true;                           // false after a binding that threw
  Symbols symbols_;
  SizeTrace trace_;
  std::vector<std::pair<int, Size>> varying_bytes_;  // by allocation
  std::vector<int> varying_tasks_;                   // the deferred ones are numbered after the others
  std::vector<Size> varying_sizes_;                  // all of those tasks' sizes, in order
  std::vector<int64_t> terms_;
  passes::MemoryNeed need_;
  int64_t planned_room_ = 0;
  std::optional<Rise> rise_;
  int rise_threads_ = 0;
  int64_t bytes_ = 0;
  CachedBytes counted_;
};

}  // namespace singa
