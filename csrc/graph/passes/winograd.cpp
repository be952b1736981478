// The CPU's kernels choose Winograd's method by themselves where it suits. This is what leaving it out does.
#include "graph/passes/passes.h"

namespace singa::passes {

void forbid_winograd(Graph& graph) {
  for (Task& task : graph.tasks) {
    if (!has(task.op(), kConvolution)) continue;
    Window window = task.operation.attributes.as<Window>();
    window.direct = true;
    task.operation.attributes = window;
  }
}

}  // namespace singa::passes
