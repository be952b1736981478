// Joins tasks to their producers without breaking any dependency.
#pragma once

#include <functional>
#include <optional>

#include "graph/ir/graph.h"

namespace singa::passes {

// One task that does both, or nothing. `input` is where the reader first reads the producer's result.
using Join = std::function<std::optional<Task>(const Task& producer, const Task& reader, size_t input)>;

// Offers `join` each pair of one fusion region that can become neighbours: the producer moves down if
// nothing between depends on it, or the reader moves up if it depends on nothing between.
// With `lifts_sums`, a reader that only reduces may move up into another region, since it holds no memory there.
void join_pairs(Graph& graph, const Join& join, bool lifts_sums = false);

}  // namespace singa::passes
