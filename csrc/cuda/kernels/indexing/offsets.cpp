#include "cuda/kernels/indexing/offsets.h"

#include "cuda/checks.h"
#include "cuda/kernels/host.h"

namespace singa::cuda {

Kernel offsets_kernel(const Task& task) {
  return [kernel = function("find_offsets"), rule = task.operation.attributes.as<Indexing>(),
          count = task.inputs[0].view.numel()](const Arguments& arguments) {
    const int64_t* const indices = as<int64_t>(arguments.inputs[0]);
    launch_check(arguments, {rule.error, rule.message, rule.extent}, [&](Check check) {
      launch_over(kernel, count, offsets::Parameters{rule, count, indices, as<int64_t>(arguments.outputs[0]), check});
    });
  };
}

}  // namespace singa::cuda
