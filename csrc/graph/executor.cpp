#include "graph/executor.h"

#include "graph/program.h"

namespace singa {
namespace {

class Stepper final : public Execution {
 public:
  Stepper(const Plan& plan, const Batch& batch, Engine engine)
      : plan_(plan),
        graph_(plan.graph),
        batch_(batch),
        engine_(engine),
        temporaries_(graph_.places.size()),
        taints_(graph_.places.size()) {
    for (size_t slot = 0; slot < batch.slots.size(); ++slot) taints_[slot] = batch.slots[slot].block->failure;
    for (int place : plan_.unused) memory(place).reset();
    try {
      if (plan_.arena_bytes > 0) arena_ = Memory::allocate_arena(plan_.arena_bytes);
    } catch (const Error&) {
      // Each place is then allocated by itself, and only the steps that do not fit fail.
    }
  }

  std::optional<Outcome> run_until(Clock::time_point deadline, int threads, const Watcher& watcher) override {
    threads_ = threads;
    while (next_ < plan_.steps.size()) {
      const size_t s = next_++;
      watcher ? watcher(s, [&] { run_step(s); }) : run_step(s);
      for (int place : plan_.steps[s].frees) memory(place).reset();
      if (next_ < plan_.steps.size() && Clock::now() > deadline) return {};
    }
    if (!graph_.deferred.empty()) carry_deferred();
    return std::move(outcome_);
  }

 private:
  FailureRef taint_of(const Plan::Step& step) const {
    FailureRef failure;
    for (const Plan::Access& input : step.inputs) {
      if (taints_[input.place]) failure = earlier(failure, taints_[input.place]);
    }
    return failure;
  }

  void run_step(size_t s) {
    const Plan::Step& step = plan_.steps[s];
    if (graph_.tasks[s].op() == Op::Collective) return start_collective(graph_.tasks[s], step);
    const FailureRef failure = taint_of(step);
    if (failure && step.outputs.size() > 1) return salvage(graph_.tasks[s], step, failure);
    conclude(step, failure ? failure : attempt(graph_.tasks[s], step));
  }

  // After one is left out, a later one would meet the wrong collective of the other processes.
  void start_collective(const Task& task, const Plan::Step& step) {
    if (!lost_collective_) lost_collective_ = taint_of(step);
    if (!lost_collective_) lost_collective_ = attempt(task, step);
    conclude(step, lost_collective_);
    if (lost_collective_) report(lost_collective_, {});
  }

  // Fusion must not spread an error: the outputs that do not depend on it get a kernel of their own.
  void salvage(const Task& task, const Plan::Step& step, const FailureRef& failure) {
    Flags tainted;
    for (const Plan::Access& input : step.inputs) tainted.push_back(taints_[input.place] != nullptr);
    Flags sound = outputs_reached(task, tainted);
    for (bool& flag : sound) flag = !flag;
    Plan::Step lost;
    for (size_t o = 0; o < sound.size(); ++o) {
      if (!sound[o]) lost.outputs.push_back(step.outputs[o]);
    }
    if (lost.outputs.size() < sound.size()) {
      Task rest = task;
      keep_outputs(rest, sound);
      Plan::Step smaller = bare_step(graph_, rest);
      smaller.kernel = [&](const Arguments& arguments) {
        Overwriters overwriters;
        for (char* input : std::span(arguments.inputs, rest.inputs.size())) {
          const size_t o =
              std::find(arguments.outputs, arguments.outputs + rest.outputs.size(), input) - arguments.outputs;
          overwriters.push_back(o < rest.outputs.size() ? o : -1);
        }
        engine_(rest, overwriters)(arguments);
      };
      conclude(smaller, attempt(rest, smaller));
    }
    conclude(lost, failure);
  }

  void conclude(const Plan::Step& step, const FailureRef& failure) {
    for (const Plan::Access& output : step.outputs) failure ? skipped(output, failure) : wrote(output);
    if (failure) report(failure, failure->thread);
  }

  void report(const FailureRef& failure, std::thread::id to) {
    FailureRef& first = outcome_.failures[to];
    first = earlier(first, failure);
  }

  FailureRef attempt(const Task& task, const Plan::Step& step) {
    const Node& node = batch_.nodes[task.node];
    const auto fail = [&](Error::Kind kind, const char* message) {
      const Error error(kind, std::string(node.name) + ": " + message);
      const std::thread::id thread = task.op() == Op::Wait ? std::thread::id() : node.thread;
      return std::make_shared<const Failure>(Failure{error, batch_.sequence(task.node), thread});
    };
    try {
      step.kernel ? launch(step) : task.op() == Op::Wait ? node.call->wait() : call(step, *node.call);
      return nullptr;
    } catch (const Error& error) {
      return fail(error.kind, error.what());
    } catch (const std::bad_alloc&) {
      return fail(Error::Kind::OutOfMemory, "singa out of memory");
    } catch (const std::exception& error) {
      return fail(Error::Kind::Runtime, error.what());
    }
  }

  void launch(const Plan::Step& step) {
    pointers_.clear();
    for (const Plan::Access& input : step.inputs) pointers_.push_back(address(input));
    for (const Plan::Access& output : step.outputs) {
      if (output.reuses >= 0 && !memory(output.place)) memory(output.place) = std::move(memory(output.reuses));
      pointers_.push_back(address(output));
    }
    if (step.hands_over && pointers_[0] == pointers_[1]) return;
    step.kernel({pointers_.data(), pointers_.data() + step.inputs.size(), batch_.scalars.data(), threads_});
    ++outcome_.kernels_launched;
  }

  void call(const Plan::Step& step, HostCall& host) {
    std::vector<Memory*> inputs, outputs;
    for (const Plan::Access& input : step.inputs) inputs.push_back(&allocated(input.place));
    for (const Plan::Access& output : step.outputs) outputs.push_back(&memory(output.place));
    host.run(inputs, outputs);
    ++outcome_.kernels_launched;
  }

  // The block that a live place is, if any.
  const Batch::Slot* live_slot(int place) const {
    const Place& found = graph_.places[place];
    return found.live && found.slot >= 0 ? &batch_.slots[found.slot] : nullptr;
  }

  void wrote(const Plan::Access& output) {
    if (!output.partial) taints_[output.place] = nullptr;
    if (const Batch::Slot* slot = live_slot(output.place)) {
      slot->block->written.store(true, std::memory_order_relaxed);
      if (!output.partial) slot->block->failure = nullptr;
    }
  }

  void skipped(const Plan::Access& output, const FailureRef& failure) {
    taints_[output.place] = failure;
    const Batch::Slot* slot = live_slot(output.place);
    if (!slot) return;
    if (slot->block->written && slot->first_write < failure->sequence) return report(failure, {});
    slot->block->failure = failure;
  }

  // Turns the deferred tasks into nodes. The temporaries that they use become blocks without a tensor.
  void carry_deferred() {
    std::vector<BlockRef> blocks(graph_.places.size());
    const int* slot = batch_.operand_slots.data();
    for (const Node& node : batch_.nodes) {
      for (const Operand& input : node.inputs) blocks[*slot++] = input.block;
      for (const Operand& output : node.outputs) blocks[*slot++] = output.block;
    }
    const auto operand = [&](const Use& use) {
      const int place = graph_.values[use.value].place;
      if (!blocks[place]) {
        blocks[place] = std::make_shared<Block>(graph_.places[place].bytes);
        blocks[place]->live = false;
        blocks[place]->memory = std::move(temporaries_[place]);
      }
      Operand result{blocks[place], use.view};
      result.view.offset += origin(place) / item_size(use.view.dtype);
      return result;
    };
    for (const Task& task : graph_.deferred) {
      const Plan::Step step = bare_step(graph_, task);
      if (const FailureRef failure = taint_of(step)) {
        conclude(step, failure);
        continue;
      }
      Node& node = outcome_.deferred.emplace_back(Node{batch_.nodes[task.node].name, task.operation, {}, {}, {}, {}});
      for (const Use& input : task.inputs) node.inputs.push_back(operand(input));
      node.outputs.push_back(operand(task.outputs[0]));
      node.outputs[0].block->deferred = true;
      for (Instruction& instruction : node.operation.program) {
        if (instruction.kind == Instruction::Kind::Scalar)
          node.scalars.push_back(batch_.scalars[std::exchange(instruction.index, node.scalars.size())]);
      }
    }
  }

  Memory& memory(int place) {
    const int slot = graph_.places[place].slot;
    return slot >= 0 ? batch_.slots[slot].block->memory : temporaries_[place];
  }

  Memory& allocated(int place) {
    Memory& result = memory(place);
    if (result) return result;
    const int64_t offset = plan_.arena_offsets[place];
    return result = offset >= 0 && arena_ ? Memory::borrow(arena_.data() + offset)
                                          : Memory::allocate(graph_.places[place].bytes);
  }

  int64_t origin(int place) const {
    const int slot = graph_.places[place].slot;
    return slot >= 0 ? batch_.slots[slot].origin : 0;
  }

  char* address(const Plan::Access& access) {
    return allocated(access.place).data() + origin(access.place) + access.offset;
  }

  const Plan& plan_;
  const Graph& graph_;
  const Batch& batch_;
  const Engine engine_;
  int threads_ = 1;
  size_t next_ = 0;
  Memory arena_;
  std::vector<Memory> temporaries_;
  std::vector<FailureRef> taints_;  // why each place does not hold the value that the program gave it
  FailureRef lost_collective_;
  std::vector<char*> pointers_;
  Outcome outcome_;
};

}  // namespace

std::unique_ptr<Execution> Execution::of(const Plan& plan, const Batch& batch, Engine engine) {
  return std::make_unique<Stepper>(plan, batch, engine);
}

}  // namespace singa
