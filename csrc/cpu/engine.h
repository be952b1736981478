#pragma once

#include <string>

#include "graph/runtime/engine.h"

namespace singa::cpu {

// Per second. The triad is STREAM's, which reads two arrays and writes a third.
struct MachineRates {
  double flops, read_bytes, triad_bytes;
};

// The dot-product instructions that the processor has for the vectors of one instruction set.
struct DotProducts {
  bool of_bytes = false;    // VNNI
  bool of_bfloats = false;  // AVX-512 BF16
  bool of_tiles = false;    // AMX, for which we have no kernel
};
const DotProducts& dot_products(int vector_bits);

// The kernels of one instruction set.
class CpuEngine final : public Engine {
 public:
  using Prepare = Kernel (*)(const Task& task, const InputAliases& aliases);
  using Measure = MachineRates (*)(int threads, int64_t stream_floats);
  using Format = WeightFormat (*)(const Task& task);

  CpuEngine(const char* name, DotProducts dots, Prepare prepare, Format format, Measure measure)
      : name(name), measure(measure), dots_(dots), prepare_(prepare), format_(format) {}

  bool supports(Op op, DType dtype) const override {
    return contains(info(op).dtypes, dtype) ||
           (op == Op::MatMul && (dtype == DType::F64 || (dtype == DType::I8 && dots_.of_bytes)));
  }
  // `result_matrix`, which an epilogue runs over, is of float32.
  bool takes_epilogue(const Task& task) const override {
    return Engine::takes_epilogue(task) && task.outputs[0].view.dtype == DType::F32;
  }
  bool runs_as_epilogue(const Program&) const override { return true; }
  bool is_outrun_in(DType dtype) const override { return dtype == DType::BF16 && dots_.of_tiles; }
  bool widens_weights(DType dtype) const override {
    return dtype == DType::I8 || dtype == DType::U8 || dtype == DType::F16 || dtype == DType::BF16;
  }
  int64_t most_scratch(const Task& task, int threads) const override;
  WeightFormat weight_format(const Task& task) const override { return format_(task); }
  Kernel prepare(const Task& task, const InputAliases& aliases) const override { return prepare_(task, aliases); }

  const char* name;  // of the instruction set
  Measure measure;

 private:
  DotProducts dots_;
  Prepare prepare_;
  Format format_;
};

// One for each set that this build has and this processor can run, the narrowest first.
std::vector<CpuEngine>& engines();

}  // namespace singa::cpu
