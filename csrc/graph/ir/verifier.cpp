#include "graph/ir/verifier.h"

#include <numeric>

#include "graph/ir/printer.h"

namespace singa {
namespace {

using Kind = Instruction::Kind;

std::string name_of(int value) { return "%" + std::to_string(value); }

std::vector<int> nodes_of(const Graph& graph, Op op) {
  std::vector<int> nodes;
  for (const Task& task : graph.tasks) {
    if (task.op() == op) nodes.push_back(task.node);
  }
  return nodes;
}

// Follows which value each allocation holds as the tasks run. Each function returns the fault that it finds, if any.
class Versions {
 public:
  Versions(const Graph& graph, size_t blocks)
      : graph_(graph), held_(graph.allocations.size(), -1), defined_(graph.values.size()) {
    std::iota(held_.begin(), held_.begin() + blocks, 0);
    std::fill_n(defined_.begin(), blocks, true);
  }

  std::string run(const Task& task) {
    if (task.op() == Op::Wait) return "";  // its operands only keep its collective's memory
    for (const Use& input : task.inputs) {
      if (std::string fault = read(input.value); !fault.empty()) return fault;
    }
    for (const Use& output : task.outputs) {
      const Value& value = graph_.values[output.value];
      if (std::string fault = value.base >= 0 ? read(value.base) : ""; !fault.empty()) return fault;
      if (value.base >= 0 && graph_.values[value.base].allocation != value.allocation)
        return name_of(output.value) + " does not lie where its base does";
      if (defined_[output.value]) return name_of(output.value) + " is defined twice";
      defined_[output.value] = true;
      held_[value.allocation] = output.value;
    }
    return "";
  }

  bool was_written(int block) const { return held_[block] != block; }

 private:
  std::string read(int value) const {
    if (!defined_[value]) return name_of(value) + " is used before it is defined";
    const int held = held_[graph_.values[value].allocation];
    return held == value ? "" : name_of(value) + " is used after " + name_of(held) + " has overwritten it";
  }

  const Graph& graph_;
  std::vector<int> held_;
  std::vector<bool> defined_;
};

std::string fault_in_roles(const Roles& roles, std::span<const Use> uses, bool has_layouts) {
  if (uses.size() < roles.required() || uses.size() > roles.size())
    return "the op's row allows another number of operands";
  for (size_t i = 0; i < uses.size(); ++i) {
    const Role role = roles[i];
    if (role.layout == Role::Layout::Dense && !uses[i].view.is_contiguous())
      return std::string(role.name) + " is not contiguous";
    if (role.layout == Role::Layout::Image && has_layouts && !uses[i].view.is_channels_last())
      return std::string(role.name) + " is not channels-last";
  }
  return "";
}

}  // namespace

Verifier::Verifier(const Graph& recorded, std::vector<int64_t> origins, int scalars)
    : origins_(std::move(origins)),
      scalars_(scalars),
      fallbacks_(nodes_of(recorded, Op::Fallback)),
      collectives_(nodes_of(recorded, Op::Collective)) {
  for (const Task& task : recorded.tasks) {
    for (const Use& output : task.outputs) {
      if (recorded.allocation_of(output.value).live)
        written_blocks_.push_back(recorded.values[output.value].allocation);
    }
  }
}

void Verifier::check(const Graph& graph, const char* pass) const {
  const auto fail = [&](const std::string& fault) {
    throw Error(Error::Kind::Runtime, std::string("singa's graph is wrong after `") + pass + "`: " + fault);
  };
  Versions versions(graph, origins_.size());
  for (const std::vector<Task>* tasks : {&graph.tasks, &graph.deferred}) {
    for (const Task& task : *tasks) {
      std::string fault = fault_in_operands(graph, task);
      if (fault.empty()) fault = fault_in_program(task);
      if (fault.empty()) fault = versions.run(task);
      if (!fault.empty()) fail(fault + ", in\n" + to_text(graph, task));
    }
  }
  for (int block : written_blocks_) {
    if (!versions.was_written(block)) fail("nothing writes the live block of " + name_of(block) + " any more");
  }
  if (!std::ranges::is_permutation(nodes_of(graph, Op::Fallback), fallbacks_))
    fail("a fallback was dropped or repeated");
  if (nodes_of(graph, Op::Collective) != collectives_) fail("the collectives are not the program's, in its order");
}

std::string Verifier::fault_in_operands(const Graph& graph, const Task& task) const {
  for (const std::vector<Use>* uses : {&task.inputs, &task.outputs}) {
    for (const auto& [value, view] : *uses) {
      if (value < 0 || value >= std::ssize(graph.values)) return name_of(value) + " does not exist";
      const Allocation& allocation = graph.allocation_of(value);
      const int64_t origin = allocation.slot >= 0 ? origins_[allocation.slot] : 0;
      if (view.numel() == 0) return "the view of " + name_of(value) + " is empty";
      if (origin + view.byte_offset() < 0 || origin + view.byte_end() > allocation.bytes)
        return "the view of " + name_of(value) + " reaches outside its " + std::to_string(allocation.bytes) + " bytes";
      if (runs_program(task.op()) && !task.outputs.empty() && view.sizes != task.outputs[0].view.sizes)
        return "the views' sizes differ";
    }
  }
  if (!has_right_attributes(task.operation)) return "the attributes are not of the op's type";
  if (is_host_call(task.op())) return "";
  if (task.outputs.empty()) return "there is no output";
  if (runs_program(task.op())) return "";
  const OpInfo& row = info(task.op());
  if (row.scalars > 0 && task.first_scalar + row.scalars > scalars_) return "the batch lacks the op's scalars";
  const std::string fault =
      fault_in_roles(row.inputs, std::span(task.inputs).first(task.anchor_inputs()), has_layouts_);
  // An epilogue's outputs follow the op's own.
  const size_t own_outputs = task.operation.program.empty() ? task.outputs.size() : 1;
  return fault.empty() ? fault_in_roles(row.outputs, std::span(task.outputs).first(own_outputs), has_layouts_) : fault;
}

std::string Verifier::fault_in_program(const Task& task) const {
  const Program& program = task.operation.program;
  const bool is_epilogue = !runs_program(task.op());
  if (is_epilogue && program.empty()) return "";
  if (is_epilogue && !has(task.op(), kEpilogue)) return "the op takes no epilogue";
  std::vector<int> stores(task.outputs.size());
  for (int position = 0; position < std::ssize(program); ++position) {
    const Instruction& instruction = program[position];
    const auto fault = [&](const char* what) { return "instruction " + std::to_string(position) + " " + what; };
    for (int argument : std::span(instruction.arguments).first(instruction.arity)) {
      if (argument < 0 || argument >= position || program[argument].kind == Kind::Store)
        return fault("takes a result that is not there yet");
    }
    const int index = instruction.index;
    if (instruction.kind == Kind::Scalar && (index < 0 || index >= scalars_)) return fault("names no scalar");
    if (!instruction.reads() && instruction.kind != Kind::Store) continue;
    if (instruction.reads() && is_epilogue && index == kAnchorResult) continue;
    const std::vector<Use>& uses = instruction.reads() ? task.inputs : task.outputs;
    if (index < 0 || index >= std::ssize(uses)) return fault("names no operand");
    if (instruction.dtype != uses[index].view.dtype) return fault("has another dtype than its operand");
    if (instruction.reads() && uses[index].view.indirect != (instruction.kind == Kind::Gather))
      return fault("must be a gather if, and only if, its view is indirect");
    if (instruction.reduces() && task.op() == Op::Map) return fault("must not reduce");
    if (!instruction.reads()) ++stores[index];
  }
  // The kernel itself stores the first output of a task with an epilogue.
  const bool stores_each =
      std::all_of(stores.begin() + is_epilogue, stores.end(), [](int count) { return count == 1; });
  return stores_each ? "" : "an output is not stored exactly once";
}

}  // namespace singa
