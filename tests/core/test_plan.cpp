// The memory planner, the arena and the key of the plan cache.
#include <doctest/doctest.h>

#include <random>

#include "graph/plan/plan_cache.h"
#include "graph/runtime/free_ranges.h"
#include "recorder.h"

namespace singa::testing {
namespace {

TEST_CASE("a chain of any length takes turns in two slots of the arena") {
  Recorder r;
  const Operand weight = input({128, 128});
  Operand x = weight;
  for (int i = 0; i < 20; ++i) x = r.matmul(x, weight);
  keep(r.sum(x));
  const Plan plan = plan_of(r.batch(), only({Pass::Arena}));
  CHECK(plan.arena_bytes >= 2 * weight.block->bytes);
  CHECK(plan.arena_bytes < 2 * weight.block->bytes + 1024);
}

TEST_CASE("values of random sizes and lifetimes never overlap in the arena") {
  std::mt19937 random(0);
  for (int trial = 0; trial < 50; ++trial) {
    Recorder r;
    std::vector<Operand> waiting;
    for (int i = 0; i < 40; ++i) {
      waiting.push_back(r.map(Formula::Exp, {input({int64_t{1} << random() % 16})}));
      if (random() % 3 == 0) continue;
      Operand& picked = waiting[random() % waiting.size()];
      picked = r.map(Formula::Neg, {picked});
    }
    for (const Operand& each : waiting) keep(r.sum(each));
    const Plan plan = plan_of(r.batch(), only({Pass::Arena, Pass::InPlace}));  // which verifies it
    CHECK(plan.arena_bytes > 0);
    CHECK(plan.arena_bytes < plan.total_bytes);
  }
}

TEST_CASE("in_place reuses an input that dies, and only through the same view") {
  Recorder r;
  const Operand first = r.map(Formula::Exp, {input({4, 4})});
  keep(r.map(Formula::Neg, {transposed(r.map(Formula::Relu, {first}))}));
  const Plan plan = plan_of(r.batch(), only({Pass::InPlace}));
  CHECK(plan.steps[0].outputs[0].reuses == -1);
  CHECK(plan.steps[1].outputs[0].reuses == plan.steps[0].outputs[0].allocation);
  CHECK(plan.steps[2].outputs[0].reuses == -1);
}

TEST_CASE("small steps run side by side until one needs another's result") {
  Recorder r;
  const Operand weight = input({8, 8});
  const Operand first = r.matmul(weight, weight), second = r.matmul(transposed(weight), weight);
  keep(r.matmul(weight, transposed(weight)));
  keep(r.matmul(first, second));
  const Plan plan = plan_of(r.batch(), only({Pass::SideBySide, Pass::Arena}));
  CHECK(plan.steps[0].wave_length == 3);
  CHECK(plan.steps[3].wave_length == 1);
}

TEST_CASE("scratch memory gets a place in the arena once a run has shown its size") {
  Recorder r;
  keep(r.sum(input({4, 4})));
  const Settings settings = only({Pass::Arena, Pass::Scratch});
  Plan plan = plan_of(r.batch(), settings);
  CHECK(plan.steps[0].scratch_offset == -1);
  plan.steps[0].scratch_needed = 4096;
  lay_out(plan, settings, engine());
  CHECK(plan.steps[0].scratch_offset == 0);
  CHECK(plan.arena_bytes == 4096);
}

// What can differ between two runs of one small program.
struct Variation {
  Batch batch() const {
    Recorder r;
    Operand x = input({16, 4});
    x.view.sizes[0] = rows;
    x.view.offset = first_row * 4;
    const Operand square = input({4, 4});
    const Operand weight = transposes ? transposed(square) : square;
    const Operand product = r.add({Op::MatMul, MatMulOptions{tf32}}, {x, weight}, temporary({rows, 4}));
    if (keeps_product) keep(product);
    const Operand scaled = r.map(Formula::Mul, {product}, scales[0]);
    keep(r.map(formula, {scaled, r.map(Formula::Mul, {product}, scales[1])}));
    r.nodes.back().is_update = is_update;
    return r.batch();
  }

  int64_t rows = 2, first_row = 0;
  double scales[2] = {2, 2};
  Formula formula = Formula::Add;
  bool transposes = false, tf32 = false, keeps_product = false, is_update = false;
};

bool reuses_plan(const Variation& next, const Settings& settings = {}) {
  PlanCache cache;
  REQUIRE_FALSE(cache.find(Variation().batch(), {}, engine()).hit);
  return cache.find(next.batch(), settings, engine()).hit;
}

TEST_CASE("a plan's key leaves out blocks, scalars and offsets into what is only read") {
  CHECK(reuses_plan({}));
  CHECK(reuses_plan({.first_row = 5}));
  CHECK(reuses_plan({.scales = {3, 3}}));
}

TEST_CASE("a plan's key has all that the plan relies on") {
  CHECK_FALSE(reuses_plan({.rows = 3}));
  CHECK_FALSE(reuses_plan({.scales = {2, 3}}));  // the first plan shares the two products
  CHECK_FALSE(reuses_plan({.formula = Formula::Sub}));
  CHECK_FALSE(reuses_plan({.transposes = true}));
  CHECK_FALSE(reuses_plan({.tf32 = true}));
  CHECK_FALSE(reuses_plan({.keeps_product = true}));
  CHECK_FALSE(reuses_plan({.is_update = true}));
  CHECK_FALSE(reuses_plan({}, {.schedule = Schedule::Bfs}));
  CHECK_FALSE(reuses_plan({}, {.disabled = 1}));
}

TEST_CASE("once a size has changed, its plan serves any other but one") {
  PlanCache cache;
  const auto hits = [&](int64_t rows) { return cache.find(Variation{.rows = rows}.batch(), {}, engine()).hit; };
  CHECK_FALSE(hits(2));
  CHECK_FALSE(hits(3));
  for (int64_t rows : {5, 9, 16, 2, 4}) CHECK(hits(rows));
  CHECK_FALSE(hits(1));
}

TEST_CASE("attributes are equal only if every field is") {
  const Attributes steps = Recurrence{true, false, {3, 2}};
  CHECK(steps == Attributes(Recurrence{true, false, {3, 2}}));
  CHECK_FALSE(steps == Attributes(Recurrence{true, false, {3, 1}}));
  CHECK_FALSE(steps == Attributes(Recurrence{true, true, {3, 2}}));
  CHECK(steps.fields().back().name == "batch_sizes");
  CHECK_THROWS_WITH(steps.as<Window>(), "the op's attributes are no Window");
}

TEST_CASE("free ranges merge with both neighbours") {
  char memory[100];
  FreeRanges ranges;
  ranges.give(memory, 100);
  char* const taken[] = {ranges.take(10), ranges.take(20), ranges.take(30), ranges.take(40)};
  CHECK(ranges.take(1) == nullptr);
  ranges.give(taken[3], 40);
  ranges.give(taken[0], 10);
  ranges.give(taken[2], 30);
  CHECK(ranges.by_address().size() == 2);
  ranges.give(taken[1], 20);
  CHECK(ranges.take(100) == memory);
}

}  // namespace
}  // namespace singa::testing
