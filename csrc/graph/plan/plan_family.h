// The plans of one structure, and what has been seen of how its sizes change.
//
// The first plan has fixed sizes. When others come, those that have changed become symbols, and sizes that have always
// been equal share one. A later batch then only binds the symbols.
#pragma once

#include <list>

#include "graph/plan/sized_plan.h"

namespace singa {

class PlanFamily {
 public:
  enum class Found { AsItWas, Bound, Made };

  struct Advice {
    bool sizes_change;   // other plans' sizes have changed lately, so the first plan here should allow for that
    bool tries_symbols;  // plans with symbols have lately been worth their cost
    bool has_room;       // for a copy that only saves binding
  };

  // Puts the batch's plan first. If it throws, the other plans are still right.
  Found find(const Batch& batch, const Settings& settings, const Engine& engine, Advice advice);
  Plan& first() { return plans_.front().plan; }
  bool is_resizable() const { return plans_.front().has_symbols(); }
  int64_t bytes() const;

 private:
  Symbols symbols_for(const Batch& batch, bool sizes_change);
  bool has_recurred(const Batch& batch);

  std::list<SizedPlan> plans_;  // the most recently used first
  std::vector<int64_t> first_sizes_;
  Symbols symbols_;
  std::vector<uint64_t> bound_lately_;  // hashes of sizes
};

}  // namespace singa
