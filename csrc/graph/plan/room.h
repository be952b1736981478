// Whether a plan fits the memory that its batch has.
#pragma once

#include "graph/plan/plan.h"

namespace singa {

// How far the memory in use rises while the plan runs. The arena is held throughout, so a plan may need less without
// it.
struct Rise {
  int64_t with_arena, without;
};

Rise rise_of(const Plan& plan, const Engine& engine, int threads);

// Says which budget would do, given the room that the plan needs, and which values are the largest.
std::string describe_shortage(const Plan& plan, const Batch& batch, int64_t room);

}  // namespace singa
