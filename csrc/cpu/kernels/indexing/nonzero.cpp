// The positions of the true elements of a mask. Each thread counts those of its range, and then writes them.
#include <numeric>

#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Every position is written to the next free place, and only a true one moves that on, so nothing branches on the data.
void write_positions(const uint8_t* flags, Range range, int64_t* next, const int64_t* end) {
  constexpr int64_t kStretch = 64;  // skipped whole if it has no true element
  for (int64_t first = range.begin; first < range.end; first += kStretch) {
    const int64_t last = std::min(range.end, first + kStretch);
    uint8_t any = 0;
    for (int64_t i = first; i < last; ++i) any |= flags[i];
    for (int64_t i = first; any && i < last && next < end; ++i) {
      *next = i;
      next += flags[i] != 0;
    }
  }
}

}  // namespace

Kernel nonzero_kernel(const Task& task, const InputAliases&) {
  return [count = task.inputs[0].view.numel(), room = task.outputs[0].view.numel()](const Arguments& arguments) {
    const auto* flags = reinterpret_cast<const uint8_t*>(arguments.inputs[0]);
    auto* positions = reinterpret_cast<int64_t*>(arguments.outputs[0]);
    const int parts = threads_for(count, arguments.threads);
    std::vector<int64_t> bounds(parts + 1);
    parallel(count, parts, [&](int64_t begin, int64_t end, int part) {
      bounds[part + 1] = end - begin - std::count(flags + begin, flags + end, 0);
    });
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    if (bounds.back() != room)
      throw Error(Error::Kind::Runtime, "the mask changed after its true elements were counted");
    parallel(count, parts, [&](int64_t begin, int64_t end, int part) {
      write_positions(flags, {begin, end}, positions + bounds[part], positions + bounds[part + 1]);
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
