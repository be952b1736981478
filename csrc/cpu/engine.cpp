// Everything under kernels/ is compiled once per instruction set, into a namespace of that name.
#include "cpu/engine.h"

namespace singa::cpu {

#define SINGA_DECLARE(isa)                                          \
  namespace isa {                                                   \
  Kernel compile(const Task& task, const Overwriters& overwriters); \
  }
SINGA_DECLARE(baseline)
SINGA_DECLARE(avx2)
SINGA_DECLARE(avx512)
#undef SINGA_DECLARE

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets = {{"baseline", baseline::compile}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", avx2::compile});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::compile});
  }
#endif
  return sets;
}

}  // namespace singa::cpu
