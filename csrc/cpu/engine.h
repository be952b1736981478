#pragma once

#include <string>

#include "graph/runtime/engine.h"

namespace singa::cpu {

// Per second. The triad is STREAM's, which reads two arrays and writes a third.
struct MachineRates {
  double flops, read_bytes, triad_bytes;
};

// The kernels of one instruction set.
class CpuEngine final : public Engine {
 public:
  using Prepare = Kernel (*)(const Task& task, const InputAliases& aliases);
  using Measure = MachineRates (*)(int threads, int64_t stream_floats);

  CpuEngine(const char* name, Prepare prepare, Measure measure) : name(name), measure(measure), prepare_(prepare) {}

  bool supports(Op op, DType dtype) const override {
    return contains(info(op).dtypes, dtype) || (op == Op::MatMul && dtype == DType::F64);
  }
  // `result_matrix`, which an epilogue runs over, is of float32.
  bool takes_epilogue(const Task& task) const override {
    return Engine::takes_epilogue(task) && task.outputs[0].view.dtype == DType::F32;
  }
  Kernel prepare(const Task& task, const InputAliases& aliases) const override { return prepare_(task, aliases); }

  const char* name;  // of the instruction set
  Measure measure;

 private:
  Prepare prepare_;
};

// One for each set that this build has and this processor can run, the narrowest first.
std::vector<CpuEngine>& engines();

}  // namespace singa::cpu
