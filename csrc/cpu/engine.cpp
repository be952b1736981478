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
  const auto add = [&](const char* name, int bits, auto* prepare, auto* format, auto* measure) {
    if (prepare) sets.push_back({name, dot_products(bits), prepare, format, measure});
  };
  add("baseline", 128, baseline::prepare, baseline::weight_format, baseline::measure_machine);
#ifdef __x86_64__
  const auto has_f16c = [] {  // older compilers have no name for it
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  };
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return sets;
  add("avx2", 256, avx2::prepare, avx2::weight_format, avx2::measure_machine);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    add("avx512", 512, avx512::prepare, avx512::weight_format, avx512::measure_machine);
  }
#endif
  return sets;
}

}  // namespace

const DotProducts& dot_products(int vector_bits) {
  static const std::array<DotProducts, 3> by_width = [] {
    std::array<DotProducts, 3> found;
#ifdef __x86_64__
    unsigned a = 0, b = 0, c = 0, d = 0, later = 0, unused = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    if (a >= 1) __get_cpuid_count(7, 1, &later, &b, &unused, &unused);
    constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5, kAvx512Vnni = 1 << 11, kAmxBf16 = 1 << 22;
    found[1] = {(later & kAvxVnni) != 0};
    found[2] = {(c & kAvx512Vnni) != 0, (later & kAvx512Bf16) != 0, (d & kAmxBf16) != 0};
#endif
    return found;
  }();
  return by_width[vector_bits / 256];
}

std::vector<CpuEngine>& engines() {
  static auto& usable = never_destroyed<std::vector<CpuEngine>>(usable_engines());
  return usable;
}

}  // namespace singa::cpu
