// While `singa_logs_only` is set, the emulated driver runs no kernel and copies nothing. It notes each call that a
// real one would act on, for benchmarks/torch_singa_benchmarks/gpu_model.py.
#pragma once

#include <cstdint>

namespace singa::cuda::emulator {

struct Call {
  // The amount is a number of kernels or bytes, or an event.
  enum Kind : int64_t {
    Launch,
    LaunchGraph,
    BuildGraph,
    UpdateGraph,
    Upload,
    Copy,
    Download,
    RecordEvent,
    HoldUpStream,
    WaitForEvent,
    WaitForStream,
  };

  Kind kind;
  int64_t nanoseconds;  // of the process's time on the processor
  int64_t stream;
  int64_t amount;
};

// Returns whether the driver only logs.
bool logged(Call::Kind kind, const void* stream, int64_t amount);

}  // namespace singa::cuda::emulator

#pragma GCC visibility push(default)
extern "C" {
extern bool singa_logs_only;
// Hands over the calls since it was last called. They are valid until the next time.
const singa::cuda::emulator::Call* singa_take_calls(int64_t* count);
}
#pragma GCC visibility pop
