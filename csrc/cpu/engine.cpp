// Everything under kernels/ is compiled once per instruction set, into a namespace of that name.
#include "cpu/engine.h"

#include "graph/support/never_destroyed.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace singa::cpu {

// Weak, because a build for one processor leaves the other sets out.
#define SINGA_DECLARE(isa)                                                        \
  namespace isa {                                                                 \
  [[gnu::weak]] Kernel prepare(const Task& task, const InputAliases& aliases);    \
  [[gnu::weak]] WeightFormat weight_format(const Task& task);                     \
  [[gnu::weak]] MachineRates measure_machine(int threads, int64_t stream_floats); \
  }
SINGA_DECLARE(baseline)
SINGA_DECLARE(avx2)
SINGA_DECLARE(avx512)
#undef SINGA_DECLARE

namespace {

std::vector<CpuEngine> usable_engines() {
  std::vector<CpuEngine> sets;
  const auto add = [&](const char* name, auto* prepare, auto* format, auto* measure) {
    if (prepare) sets.push_back({name, prepare, format, measure});
  };
  add("baseline", baseline::prepare, baseline::weight_format, baseline::measure_machine);
#ifdef __x86_64__
  const auto has_f16c = [] {  // older compilers have no name for it
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  };
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return sets;
  add("avx2", avx2::prepare, avx2::weight_format, avx2::measure_machine);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    add("avx512", avx512::prepare, avx512::weight_format, avx512::measure_machine);
  }
#endif
  return sets;
}

}  // namespace

std::vector<CpuEngine>& engines() {
  static auto& usable = never_destroyed<std::vector<CpuEngine>>(usable_engines());
  return usable;
}

}  // namespace singa::cpu
