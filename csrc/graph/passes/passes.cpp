// The passes, in the order in which they run.
#include "graph/passes/passes.h"

namespace singa {
namespace {

enum Pass { kDeadCode, kLayout, kInPlace };

}  // namespace

std::vector<std::string> pass_names() { return {"dead_code", "layout"}; }

void optimize(Graph& graph, const Settings& settings) {
  const auto enabled = [&](Pass pass) { return !(settings.disabled >> pass & 1); };
  if (enabled(kDeadCode)) remove_dead_code(graph);
  choose_layouts(graph, enabled(kLayout));
  if (settings.schedule == Schedule::Bfs) order_breadth_first(graph);
  if (settings.schedule == Schedule::Memory) order_for_memory(graph);
}

}  // namespace singa
