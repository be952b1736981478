#include "graph/ir/graph.h"

namespace singa {
namespace {

std::vector<Use> examples_of(const std::vector<passes::Use>& uses) {
  std::vector<Use> result;
  result.reserve(uses.size());
  for (const auto& [value, view] : uses) {
    View& example = result.emplace_back(Use{value, {view.dtype, {}, {}, view.offset.example(), view.indirect}}).view;
    for (Size size : view.sizes) example.sizes.push_back(size.example());
    for (Size stride : view.strides) example.strides.push_back(stride.example());
  }
  return result;
}

std::vector<Task> examples_of(std::vector<passes::Task> tasks) {
  std::vector<Task> result;
  result.reserve(tasks.size());
  for (passes::Task& task : tasks) result.push_back(example_of(std::move(task)));
  return result;
}

}  // namespace

template <class Int>
int BasicGraph<Int>::add_temporary(Int bytes) {
  values.push_back({static_cast<int>(allocations.size())});
  allocations.push_back({bytes});
  return static_cast<int>(values.size()) - 1;
}

template <class Int>
void BasicGraph<Int>::drop_emptied() {
  std::erase_if(tasks, [](const auto& task) { return task.outputs.empty() && !is_host_call(task.op()); });
}

template <class Int>
void BasicGraph<Int>::reorder(const std::vector<int>& order) {
  std::vector<BasicTask<Int>> ordered;
  ordered.reserve(order.size());
  for (int t : order) ordered.push_back(std::move(tasks[t]));
  tasks = std::move(ordered);
}

template <class Int>
void BasicGraph<Int>::sink(const std::vector<bool>& late) {
  const std::vector<Indices> before = dependencies();
  std::vector<bool> placed(before.size());
  std::vector<int> order;
  const auto allocation = [&](const auto& self, int t) -> void {
    if (placed[t]) return;
    placed[t] = true;
    for (int other : before[t]) self(self, other);
    order.push_back(t);
  };
  for (const bool turn : {false, true}) {
    for (int t = 0; t < std::ssize(before); ++t) {
      if (late[t] == turn) allocation(allocation, t);
    }
  }
  reorder(order);
}

template <class Int>
std::vector<Indices> BasicGraph<Int>::dependencies() const {
  std::vector<Indices> result(tasks.size());
  std::vector<int> writer(allocations.size(), -1);
  std::vector<Indices> readers(allocations.size());
  std::vector<int> fallible;  // since the last collective, which is one of them
  for (int t = 0; t < static_cast<int>(tasks.size()); ++t) {
    const auto follow = [&](int other) {
      if (other >= 0 && other != t) result[t].push_back(other);
    };
    // An error that the program meets before a collective must be known before that starts.
    if (tasks[t].op() == Op::Collective) std::ranges::for_each(std::exchange(fallible, {}), follow);
    if (can_fail(tasks[t].op())) fallible.push_back(t);
    for (const auto& input : tasks[t].inputs) {
      const int allocation = values[input.value].allocation;
      follow(writer[allocation]);
      readers[allocation].push_back(t);
    }
    for (const auto& output : tasks[t].outputs) {
      const int allocation = values[output.value].allocation;
      follow(std::exchange(writer[allocation], t));
      std::ranges::for_each(std::exchange(readers[allocation], {}), follow);
    }
    result[t].sort_unique();
  }
  return result;
}

template struct BasicGraph<int64_t>;
template struct BasicGraph<Size>;

Task example_of(passes::Task task) {
  auto& [operation, inputs, outputs, node, first_scalar, epilogue_inputs, fused, keeps_result, is_repeat, sizes_vary] =
      task;
  return {std::move(operation), examples_of(inputs), examples_of(outputs), node,      first_scalar,
          epilogue_inputs,      std::move(fused),    keeps_result,         is_repeat, sizes_vary};
}

Graph example_of(passes::Graph graph) {
  auto& [allocations, values, tasks, deferred, equal_scalars, equal_attributes, zero_scalars] = graph;
  Graph result{{},
               std::move(values),
               examples_of(std::move(tasks)),
               examples_of(std::move(deferred)),
               std::move(equal_scalars),
               std::move(equal_attributes),
               std::move(zero_scalars)};
  result.allocations.reserve(allocations.size());
  for (const auto& [bytes, slot, live, fresh] : allocations)
    result.allocations.push_back({bytes.example(), slot, live, fresh});
  return result;
}

passes::Task copy_task(passes::Use from, passes::Use to, int node) {
  return {copy_operation(from.view.dtype), {from}, {to}, node, 0};
}

template <class Int>
bool is_copy(const BasicTask<Int>& task) {
  const Program& program = task.operation.program;
  return task.op() == Op::Map && program.size() == 2 && program[0].kind == Instruction::Kind::Load &&
         program[0].dtype == program[1].dtype;
}

template bool is_copy(const Task&);
template bool is_copy(const passes::Task&);

}  // namespace singa
