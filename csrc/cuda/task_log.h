// The tasks that the engine runs, for the model of a step in benchmarks/. All of it needs the executing lock.
#pragma once

#include <memory>
#include <optional>

#include "graph/ir/graph.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {

struct LoggedTask {
  std::shared_ptr<const Task> task;
  int64_t launch;  // how many had been made before it
  int64_t scratch_bytes = 0;
};

using TaskLog = std::optional<std::vector<LoggedTask>>;

// Nothing is logged while it has no value.
inline TaskLog& task_log = never_destroyed<TaskLog>();

}  // namespace singa::cuda
