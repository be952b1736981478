#pragma once

#include "graph/ir/usage.h"

namespace singa::passes {

// For each value, whether wider ones that wait across the cut follow from it alone, so that it is the one to keep.
std::vector<bool> narrowest_sources(const Graph& graph, const Usage& usage, int cut);

}  // namespace singa::passes
