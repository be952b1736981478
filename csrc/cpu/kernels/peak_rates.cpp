// The most that this instruction set and the memory can do, for the rooflines of the benchmarks and of explain.
#include <chrono>
#include <memory>

#include "cpu/engine.h"
#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {
namespace {

constexpr int kChains = 12;  // independent sums, enough to hide the latency
constexpr int kRepeats = 5;

// The median time that the threads take to share `count` items.
template <class Body>
double seconds(int64_t count, int threads, const Body& body) {
  std::array<double, kRepeats> times;
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    parallel(count, threads, [&](int64_t begin, int64_t end, int) { body(Range{begin, end}); });
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[kRepeats / 2];
}

// Makes the compiler compute the vectors.
SINGA_INLINE void keep(std::span<const Vec> sums) {
  Vec total{};
  for (Vec sum : sums) total += sum;
  asm volatile("" : : "m"(total));
}

void multiply_and_add(Range steps) {
  Vec sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = broadcast<float>(i);
  for (int64_t step = 0; step < steps.size(); ++step) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = madd(sum, broadcast(0.999f), broadcast(0.1f));
  }
  keep(sums);
}

}  // namespace

MachineRates measure_machine(int threads, int64_t stream_floats) {
  constexpr int64_t kStepsPerThread = 1 << 22;
  const int64_t vectors = stream_floats / kWidth;
  const int64_t bytes = vectors * sizeof(Vec);
  const int64_t steps = kStepsPerThread * threads;
  const std::unique_ptr<Vec[]> memory(new Vec[3 * vectors]);  // not the device's, whose peak it would raise
  float* a = floats(reinterpret_cast<char*>(memory.get()));
  float* b = a + vectors * kWidth;
  float* c = b + vectors * kWidth;
  parallel(3 * vectors * kWidth, threads, [&](int64_t begin, int64_t end, int) { std::fill(a + begin, a + end, 1.f); });
  const auto read = [&](Range range) {
    Vec sums[3] = {};
    for (int64_t i = range.begin * kWidth; i < range.end * kWidth; i += kWidth) {
      sums[0] += load(a + i);
      sums[1] += load(b + i);
      sums[2] += load(c + i);
    }
    keep(sums);
  };
  const auto triad = [&](Range range) {
    for (int64_t i = range.begin * kWidth; i < range.end * kWidth; i += kWidth)
      store(a + i, madd(load(b + i), broadcast(3.f), load(c + i)));
  };
  return {2.0 * kChains * kWidth * steps / seconds(steps, threads, multiply_and_add),
          3 * bytes / seconds(vectors, threads, read), 3 * bytes / seconds(vectors, threads, triad)};
}

}  // namespace singa::cpu::SINGA_ISA
