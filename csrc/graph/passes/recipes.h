// Which temporaries can be made again, by running the tasks that made them once more.
#pragma once

#include "graph/ir/usage.h"
#include "graph/runtime/batch.h"

namespace singa::passes {

// Of one allocation. Tasks are named by position.
struct Recipe {
  Indices writers;
  int value = -1;  // the last that they write
  int last_use = -1;
  // It is a temporary, its writers are pure and cannot fail, and they all come before its first reader.
  bool is_repeatable = false;
};

std::vector<Recipe> recipes_of(const Graph& graph, std::span<const Task> tasks, const Batch& batch);

// A copy of the writer that makes its part of `allocation` anew. `latest` is the value that earlier writers of the
// recipe have made, or -1, and becomes this one's. Any other output that the kernel must have gets a temporary of its
// own.
Task repeat_writer(Graph& graph, const Task& writer, int allocation, int& latest);

}  // namespace singa::passes
