#pragma once

#include <string>

#include "graph/graph.h"
#include "graph/settings.h"

namespace singa {

// The optimisations that `Settings::disabled` can leave out.
std::vector<std::string> pass_names();

// Runs the passes, and leaves the tasks in the order of the schedule.
void optimize(Graph& graph, const Settings& settings);

void remove_dead_code(Graph& graph);
void choose_layouts(Graph& graph, bool propagate);
void order_breadth_first(Graph& graph);
void order_for_memory(Graph& graph);

}  // namespace singa
