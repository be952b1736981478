// Joins the rows of two matrices. Where the result lies on the first, only the second is copied.
#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {

Kernel append_kernel(const Task& task, const InputAliases&) {
  const int64_t rows = task.outputs[0].view.sizes[0];
  const int64_t old = task.inputs[0].view.distinct_bytes() / rows;
  const int64_t added = task.inputs[1].view.distinct_bytes() / rows;
  return [=](const Arguments& arguments) {
    const int64_t from_pitch = arguments.pitches[0] ? arguments.pitches[0] : old;
    const int64_t to_pitch = arguments.pitches[2] ? arguments.pitches[2] : old + added;
    const int64_t moved = arguments.inputs[0] == arguments.outputs[0] ? 0 : old;
    const int threads = threads_for(rows * (moved + added) / sizeof(float), arguments.threads);
    parallel(rows, threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        char* const to = arguments.outputs[0] + row * to_pitch;
        std::memcpy(to, arguments.inputs[0] + row * from_pitch, moved);
        std::memcpy(to + old, arguments.inputs[1] + row * added, added);
      }
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
