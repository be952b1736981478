#pragma once

#include <cstdint>
#include <iterator>

namespace singa {

enum class Schedule : uint8_t { Memory, Serial, Bfs, Eager };

// The optimisations that can be left out, with the names that `disable` takes. passes/passes.cpp runs the passes.
#define SINGA_PASSES(ROW)                          \
  ROW(DeadCode, dead_code)                         \
  ROW(SliceSums, slice_sums)                       \
  ROW(CommonSubexpressions, common_subexpressions) \
  ROW(Defer, defer)                                \
  ROW(Layout, layout)                              \
  ROW(Winograd, winograd)                          \
  ROW(Recompute, recompute)                        \
  ROW(Copies, copies)                              \
  ROW(Quantized, quantized)                        \
  ROW(Fusion, fusion)                              \
  ROW(GatherScatter, gather_scatter)               \
  ROW(Merge, merge)                                \
  ROW(Epilogue, epilogue)                          \
  ROW(SplitRows, split_rows)                       \
  ROW(InPlace, in_place)                           \
  ROW(Arena, arena)                                \
  ROW(Scratch, scratch)                            \
  ROW(PackWeights, pack_weights)                   \
  ROW(Append, append)                              \
  ROW(PlanCache, plan_cache)                       \
  ROW(Resize, resize)                              \
  ROW(Overlap, overlap)                            \
  ROW(ParallelRegion, parallel_region)             \
  ROW(SideBySide, side_by_side)

enum class Pass : uint8_t {
#define SINGA_ENUMERATOR(pass, name) pass,
  SINGA_PASSES(SINGA_ENUMERATOR)
#undef SINGA_ENUMERATOR
};

inline constexpr const char* kPassNames[] = {
#define SINGA_NAME(pass, name) #name,
    SINGA_PASSES(SINGA_NAME)
#undef SINGA_NAME
};

constexpr uint32_t kAllPasses = (1 << std::size(kPassNames)) - 1;

// It fits a word, so that it is read without a lock.
struct alignas(8) Settings {
  bool enables(Pass pass) const { return !(disabled >> static_cast<int>(pass) & 1); }
  int64_t least(int64_t amount) const { return any_size ? 0 : amount; }

  Schedule schedule = Schedule::Memory;
  bool strict = false;
  uint64_t disabled : 28 = 0;  // a bit for each Pass
  // The rest are for tests.
  bool any_size : 1 = false;       // passes also work on the small tensors that they would leave alone
  bool guard_bytes : 1 = false;    // there is no arena, and each kernel is checked for stray writes
  bool verify : 1 = false;         // the graph is checked after each pass, and so is the plan
  bool short_windows : 1 = false;  // a window is cut every few nodes
  bool least_memory : 1 = false;   // each plan takes as little memory as it can
};

static_assert(sizeof(Settings) == 8 && std::size(kPassNames) <= 28);

}  // namespace singa
