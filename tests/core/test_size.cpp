// Sizes that are traced, so that a plan can be bound to others.
#include <doctest/doctest.h>

#include <optional>

#include "graph/ir/size.h"

namespace singa {
namespace {

// Traces `compute` at the sizes 6 and 4, and gives its result at two others. Empty if a guard fails there.
std::optional<int64_t> replayed(Size (*compute)(Size, Size), int64_t a, int64_t b) {
  SizeTrace trace;
  const SizeTrace::Scope scope(trace);
  const Size result = compute(trace.symbol(0, 6), trace.symbol(1, 4));
  std::vector<int64_t> terms;
  if (!trace.evaluate(std::vector{a, b}, terms)) return {};
  return result.value(terms);
}

TEST_CASE("arithmetic on sizes holds for any others") {
  const auto compute = [](Size a, Size b) { return (a * b + 3) / 2 - a % b + smaller(a, b); };
  CHECK(replayed(compute, 6, 4) == 15);
  CHECK(replayed(compute, 1, 100) == 51);
}

TEST_CASE("a comparison holds only for the sizes that give the same answer") {
  const auto compute = [](Size a, Size b) { return a > b && b != 1 ? a - b : 0; };
  CHECK(replayed(compute, 9, 2) == 7);
  CHECK_FALSE(replayed(compute, 4, 4));
  CHECK_FALSE(replayed(compute, 9, 1));
}

TEST_CASE("a test that is built of differences guards only its outcome") {
  const auto compute = [](Size a, Size b) { return either(differ(a, 1), differ(b, 1)) == 0 ? 0 : a; };
  CHECK(replayed(compute, 1, 5) == 1);
  CHECK_FALSE(replayed(compute, 1, 1));
}

TEST_CASE("a division by zero waits for the guard that rules it out") {
  const auto compute = [](Size a, Size b) {
    const Size quotient = a / b;
    return b > 0 ? quotient : 0;
  };
  CHECK_FALSE(replayed(compute, 5, 0));
}

}  // namespace
}  // namespace singa
