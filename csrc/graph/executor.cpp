#include "graph/executor.h"

namespace singa {
namespace {

using FailureRef = std::shared_ptr<const Failure>;

FailureRef earlier(FailureRef a, FailureRef b) { return !a || (b && b->sequence < a->sequence) ? b : a; }

class Execution {
 public:
  Execution(const Plan& plan, const Batch& batch, int threads)
      : plan_(plan), batch_(batch), threads_(threads), temporaries_(plan.places.size()), taints_(plan.places.size()) {
    for (size_t slot = 0; slot < batch.slots.size(); ++slot) taints_[slot] = batch.slots[slot].block->failure;
  }

  Outcome run() {
    for (const Plan::Step& step : plan_.steps) {
      FailureRef failure;
      for (const Plan::Access& input : step.inputs) {
        if (taints_[input.place]) failure = earlier(failure, taints_[input.place]);
      }
      if (!failure) failure = attempt(step);
      for (const Plan::Access& output : step.outputs) failure ? skipped(output, failure) : wrote(output);
      if (failure) outcome_.failure = earlier(outcome_.failure, failure);
      for (int place : step.frees) memory(place).reset();
    }
    return outcome_;
  }

 private:
  FailureRef attempt(const Plan::Step& step) {
    const Node& node = batch_.nodes[step.node];
    const auto fail = [&](Error::Kind kind, const char* message) {
      const Error error(kind, std::string(node.name) + ": " + message);
      return std::make_shared<const Failure>(Failure{error, batch_.first_sequence + step.node});
    };
    try {
      step.kernel ? launch(step) : call(step, *node.call);
      ++outcome_.kernels_launched;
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
      if (output.reuses >= 0 && !memory(output.place) && origin(output.reuses) == 0) {
        memory(output.place) = std::move(memory(output.reuses));
      }
      pointers_.push_back(address(output));
    }
    step.kernel({pointers_.data(), pointers_.data() + step.inputs.size(), batch_.scalars.data(), threads_});
  }

  void call(const Plan::Step& step, HostCall& host) {
    std::vector<Memory*> inputs, outputs;
    for (const Plan::Access& input : step.inputs) inputs.push_back(&allocated(input.place));
    for (const Plan::Access& output : step.outputs) outputs.push_back(&memory(output.place));
    host.run(inputs, outputs);
  }

  void wrote(const Plan::Access& output) {
    if (!output.partial) taints_[output.place] = nullptr;
    if (const Place& place = plan_.places[output.place]; place.live) {
      Block& block = *batch_.slots[place.slot].block;
      block.written.store(true, std::memory_order_relaxed);
      if (!output.partial) block.failure = nullptr;
    }
  }

  void skipped(const Plan::Access& output, const FailureRef& failure) {
    taints_[output.place] = failure;
    if (const Place& place = plan_.places[output.place]; place.live) {
      const Batch::Slot& slot = batch_.slots[place.slot];
      if (!slot.block->written || slot.first_write >= failure->sequence) slot.block->failure = failure;
    }
  }

  Memory& memory(int place) {
    const int slot = plan_.places[place].slot;
    return slot >= 0 ? batch_.slots[slot].block->memory : temporaries_[place];
  }

  Memory& allocated(int place) {
    Memory& result = memory(place);
    if (!result) result = Memory::allocate(plan_.places[place].bytes);
    return result;
  }

  int64_t origin(int place) const {
    const int slot = plan_.places[place].slot;
    return slot >= 0 ? batch_.slots[slot].origin : 0;
  }

  char* address(const Plan::Access& access) {
    return allocated(access.place).data() + origin(access.place) + access.offset;
  }

  const Plan& plan_;
  const Batch& batch_;
  const int threads_;
  std::vector<Memory> temporaries_;
  std::vector<FailureRef> taints_;  // why each place does not hold the value that the program gave it
  std::vector<char*> pointers_;
  Outcome outcome_;
};

}  // namespace

Outcome execute(const Plan& plan, const Batch& batch, int threads) { return Execution(plan, batch, threads).run(); }

}  // namespace singa
