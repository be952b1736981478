// Each case makes the mistake that a pass or the planner could make.
#include <doctest/doctest.h>

#include "graph/passes/passes.h"
#include "recorder.h"

namespace singa::testing {
namespace {

using doctest::Contains;

TEST_CASE("the verifier names the fault in a graph") {
  Recorder r;
  const Operand x = input({4, 4});
  const Operand product = r.matmul(r.map(Formula::Exp, {x}), x);
  r.map_into(x, Formula::Neg, {x});
  r.collective(keep(r.map(Formula::Relu, {product})));
  const Batch batch = r.batch();
  Graph graph = example_of(passes::recorded_graph(batch));
  const Verifier verifier(graph, std::vector<int64_t>(batch.slots.size()), 0);
  verifier.check(graph, "recorded");

  std::vector<Task>& tasks = graph.tasks;
  const char* fault = nullptr;
  SUBCASE("a task that is needed is dropped") {
    tasks.erase(tasks.begin());
    fault = "is used before it is defined";
  }
  SUBCASE("a write is moved before a read") {
    std::swap(tasks[1], tasks[2]);
    fault = "has overwritten it";
  }
  SUBCASE("a task is repeated") {
    tasks.insert(tasks.begin(), tasks[0]);
    fault = "is defined twice";
  }
  SUBCASE("a write to a live block is dropped") {
    tasks.erase(tasks.begin() + 2);
    fault = "nothing writes the live block";
  }
  SUBCASE("a collective is dropped") {
    tasks.pop_back();
    fault = "the collectives are not";
  }
  SUBCASE("a view is shifted") {
    tasks[1].inputs[0].view.offset = 1;
    fault = "reaches outside its 64 bytes";
  }
  SUBCASE("a view is not aligned with the others") {
    tasks[0].inputs[0].view = temporary({16}).view;
    fault = "the views' sizes differ";
  }
  SUBCASE("an operand is lost") {
    tasks[1].inputs.pop_back();
    fault = "another number of operands";
  }
  SUBCASE("a result is transposed") {
    tasks[1].outputs[0].view.strides = {1, 4};
    fault = "product is not contiguous";
  }
  SUBCASE("the attributes are those of another op") {
    tasks[1].operation.attributes = Window{};
    fault = "not of the op's type";
  }
  SUBCASE("an instruction is not renumbered") {
    tasks[0].operation.program[1].arguments[0] = 1;
    fault = "not there yet";
  }
  SUBCASE("a load is not renumbered") {
    tasks[0].operation.program[0].index = 1;
    fault = "names no operand";
  }
  SUBCASE("a store is lost") {
    tasks[0].operation.program.pop_back();
    fault = "not stored exactly once";
  }
  if (fault) CHECK_THROWS_WITH(verifier.check(graph, "a pass"), Contains(fault));
}

TEST_CASE("the verifier names the fault in a plan") {
  Recorder r;
  const Operand weight = input({4, 4});
  keep(r.matmul(r.matmul(r.matmul(weight, weight), weight), weight));
  Plan plan = plan_of(r.batch(), only({Pass::Arena}));
  const int first = plan.steps[0].outputs[0].allocation, second = plan.steps[1].outputs[0].allocation;

  const char* fault = nullptr;
  SUBCASE("two values share bytes") {
    plan.arena_offsets[second] = plan.arena_offsets[first] + 4;
    fault = "overlap in the arena";
  }
  SUBCASE("the arena is too small") {
    plan.arena_bytes -= 4;
    fault = "reaches past the arena";
  }
  SUBCASE("a value is freed early") {
    plan.steps[0].frees.push_back(first);
    fault = "used after it was freed";
  }
  if (fault) CHECK_THROWS_WITH(verify_plan(plan), Contains(fault));
}

TEST_CASE("a graph that the verifier refuses still runs, without the passes") {
  buffer::configure({.verify = true});
  const Operand x = input({8}), result = keep(temporary({8}));
  Node node = map_node(Formula::Exp, {x}, result);
  node.operation.attributes = Window{};
  buffer::record(std::move(node));
  CHECK_THROWS_WITH(buffer::flush("test"), doctest::Contains("wrong after `recorded`"));
  CHECK(reinterpret_cast<float*>(buffer::read(*result.block, "test"))[0] == 1);
  buffer::configure({});
}

}  // namespace
}  // namespace singa::testing
