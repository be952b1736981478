#include "graph/runtime/executor.h"

#include "graph/ir/program.h"
#include "graph/runtime/check_tracker.h"
#include "graph/runtime/recycling.h"
#include "graph/runtime/scratch.h"
#include "graph/runtime/team.h"
#include "graph/support/never_destroyed.h"
#include "graph/support/spin_lock.h"

namespace singa {
namespace {

// The clock is read once the steps since the last reading are estimated to take this long.
constexpr int64_t kLongStep = 50'000;

const Error kNoMemory(Error::Kind::OutOfMemory, "singa out of memory");

// Nearly every flush leaves its spare failure unused, so the next one takes it over. Needs the executing lock.
std::shared_ptr<Failure> unused_failure() {
  static auto& spare = never_destroyed<std::shared_ptr<Failure>>();
  if (!spare || spare->sequence != UINT64_MAX) spare = std::make_shared<Failure>(Failure{kNoMemory, UINT64_MAX, {}});
  return spare;
}

// One entry for each allocation of the running plan. They are empty between plans, and are kept for their capacity.
struct AllocationStates {
  std::vector<Memory> temporaries;
  std::vector<FailureRef> taints;  // why each does not hold the value that the program gave it
};
AllocationStates& states = never_destroyed<AllocationStates>();

template <class T>
std::span<T> first_of(std::vector<T>& items, size_t count) {
  if (items.size() < count) items.resize(count);
  return std::span(items).first(count);
}

// It allocates only inside `attempt`, or where it can go on after an exception.
class PlanRunner final : public Execution {
 public:
  PlanRunner(Plan& plan, const Batch& batch, const Engine& engine, Outcome& outcome)
      : plan_(plan),
        graph_(plan.graph),
        batch_(batch),
        engine_(engine),
        outcome_(outcome),
        temporaries_(first_of(states.temporaries, graph_.allocations.size())),
        taints_(first_of(states.taints, graph_.allocations.size())),
        spare_failure_(unused_failure()) {
    if (!on_host_) checks_.emplace(plan, batch);
    for (size_t slot = 0; slot < batch.slots.size(); ++slot) {
      const Batch::Slot& each = batch.slots[slot];
      if (each.failed) taint(slot, each.block->failure ? each.block->failure : outcome.stale.at(each.block).second);
    }
    for (int allocation : plan_.unused) memory(allocation).reset();
    try {
      if (plan_.arena_bytes > 0 && !plan_.skips_arena) arena_ = Memory::allocate_arena(plan_.arena_bytes);
    } catch (const std::exception&) {
      // Each temporary then gets memory by itself, and only the steps that do not fit fail.
    }
  }

  ~PlanRunner() override {
    if (has_taints_) std::ranges::fill(taints_, nullptr);
    if (!graph_.deferred.empty()) std::ranges::for_each(temporaries_, &Memory::reset);
  }

  bool run(Turn& turn, int threads, Helpers helpers, const Watcher& watcher) override {
    threads_ = threads;
    const size_t count = plan_.steps.size();
    while (next_ < count) {
      if (!may_go_on(turn)) return false;
      bool goes_on = true;
      // PyTorch's kernels must be outside the region, or they would run on one thread.
      const auto run_kernels = [&](size_t end) {
        do {
          run_some(watcher);
        } while (next_ < end && !is_at_host_call() && (goes_on = may_go_on(turn)));
      };
      if (is_at_host_call() || threads == 1) {
        run_some(watcher);
      } else if (helpers == Helpers::Pool) {
        team::lead_pool([&] { run_kernels(count); });
      } else if (helpers == Helpers::OpenMp && next_ >= plan_.first_parallel && next_ < plan_.end_of_parallel) {
        team::lead_openmp([&] { run_kernels(plan_.end_of_parallel); });
      } else {
        run_some(watcher);
      }
      if (!goes_on) return false;
    }
    plan_.first_parallel = first_parallel_;
    plan_.end_of_parallel = end_of_parallel_;
    if (checks_ && open_checks::any() && must_end_settled()) settle_checks();
    if (!graph_.deferred.empty() && outcome_.deferred.empty()) carry_deferred();
    if (checks_ && open_checks::any()) checks_->hand_back(batch_.slot_blocks());
    if (has_taints_) note_stale_blocks();
    return true;
  }

  bool is_at_host_call() const override { return next_ < plan_.steps.size() && !plan_.steps[next_].kernel; }

 private:
  // The first launch of a GPU's kernel may have to compile it.
  bool may_go_on(Turn& turn) const {
    const bool is_host_call = is_at_host_call();
    return turn.allows(is_host_call, is_host_call || !on_host_ ? kLongStep : plan_.steps[next_].nanoseconds);
  }

  // Runs the next step, or the wave that it begins. After any failure, the steps run one by one.
  void run_some(const Watcher& watcher) {
    const size_t first = next_;
    const uint64_t loops = team::loops_posted();
    const Plan::Step& step = plan_.steps[next_];
    if (watcher) {
      watcher(next_, [&] { run_next(); });
    } else if (step.wave_length > 1 && threads_ > 1 && !has_taints_ && !outcome_.own_failures.first() &&
               (step.last_update < 0 || !cancels_update(graph_.tasks[next_], step))) {
      run_wave(step.wave_length);
    } else {
      run_next();
    }
    if (team::loops_posted() == loops) return;
    if (end_of_parallel_ == 0) first_parallel_ = first;
    end_of_parallel_ = next_;
  }

  // The leader finds all the memory, and then each thread takes a run of the steps.
  void run_wave(int length) noexcept {
    struct Member {
      FailureRef failure;
      char* pointers[kMaxOperands];
      bool has_work;
    };
    std::array<Member, kLongestWave> members;
    const std::span steps(&plan_.steps[next_], length);
    const bool waives_limit = has_updated_ && next_ < plan_.end_of_updates;
    int64_t total = 0;
    for (int i = 0; i < length; ++i) {
      const LimitWaiver waiver(waives_limit);
      members[i].has_work = false;
      members[i].failure =
          catching(graph_.tasks[next_ + i], [&] { members[i].has_work = locate(steps[i], members[i].pointers); });
      total += steps[i].nanoseconds;
    }
    const int parts = std::min({threads_, length, team::kMostSideBySide});
    const auto run_part = [&](int part) {
      const LimitWaiver waiver(waives_limit);
      int64_t start = 0;
      for (int i = 0; i < length; start += steps[i++].nanoseconds) {
        Member& member = members[i];
        if (!member.has_work || (start + steps[i].nanoseconds / 2) * parts / total != part) continue;
        member.failure = catching(graph_.tasks[next_ + i], [&] { run_kernel(steps[i], member.pointers); });
      }
    };
    team::run_parts(parts, run_part);
    for (int i = 0; i < length; ++i) {
      if (members[i].failure) outcome_.own_failures.report(members[i].failure);
      outcome_.kernels_launched += members[i].has_work && !members[i].failure;
      record_result(steps[i], members[i].failure);
      end_step();
    }
  }

  void end_step() {
    for (int allocation : plan_.steps[next_].frees) memory(allocation).reset();
    if (plan_.steps[next_].scratch_needed > plan_.steps[next_].scratch_bytes) plan_.lacks_scratch = true;
    ++next_;
  }

  void taint(int allocation, const FailureRef& failure) {
    taints_[allocation] = failure;
    has_taints_ = true;
  }

  FailureRef taint_of(const Plan::Step& step) const {
    FailureRef failure;
    if (!has_taints_) return failure;
    for (const Plan::Access& input : step.inputs) {
      if (taints_[input.allocation]) failure = earlier(failure, taints_[input.allocation]);
    }
    return failure;
  }

  // Once anything has failed, each check is settled before the next step, so that failures keep their order.
  void find_guard() noexcept {
    const bool has_failed = has_taints_ || outcome_.failures.first();
    const std::optional<CheckSet> guard = checks_->guard_for(next_, engine_);
    guard_ = has_failed ? 0 : guard.value_or(0);
    if (open_checks::any() && (has_failed || !guard)) settle_checks();
  }

  // Work that a later flush takes over must know what has failed.
  bool must_end_settled() const {
    if (has_taints_ || outcome_.failures.first()) return true;
    return !graph_.deferred.empty() && (outcome_.is_at_last_batch || checks_->defers_on_guarded_value());
  }

  void settle_checks() noexcept {
    checks_->settle(outcome_, [&](int allocation, const FailureRef& failure, bool is_lost) {
      taint(allocation, earlier(taints_[allocation], failure));
      if (const Batch::Slot* slot = is_lost ? live_slot(allocation) : nullptr) slot->block->failure = failure;
    });
  }

  void run_next() noexcept {
    const Task& task = graph_.tasks[next_];
    Plan::Step& step = plan_.steps[next_];
    if (checks_) find_guard();
    if (const FailureRef cause = step.last_update >= 0 ? cancels_update(task, step) : nullptr) {
      record_result(step, cause);
    } else if (has_updated_ && next_ < plan_.end_of_updates) {
      // The allocations are known to fit. The kernels' scratch memory must not stop the update halfway.
      const LimitWaiver waiver(true);
      run_step(task, step);
    } else {
      run_step(task, step);
    }
    end_step();
  }

  // Why an update of a parameter must be left out, if it must. The first one checks that all have memory.
  FailureRef cancels_update(const Task& task, const Plan::Step& step) {
    const std::thread::id thread = batch_.nodes[step.last_update].thread;
    if (cancels_all_updates_) return cancels_all_updates_;
    const FailureRef own = outcome_.own_failures.first_for(thread);
    if (own && own->sequence < batch_.sequence(step.last_update)) return own;
    if (has_updated_) return nullptr;
    cancels_all_updates_ = catching(task, [&] {
      if (memory_stats().allocated + plan_.total_bytes > std::min(memory_limit(), memory_budget()))
        check_room_for(bytes_for_updates());
    });
    has_updated_ = !cancels_all_updates_;
    return cancels_all_updates_;
  }

  // How far the memory in use will rise between now and the last update.
  int64_t bytes_for_updates() {
    std::vector<int64_t> held(graph_.allocations.size(), -1);  // outside the arena; -1 for no memory
    for (int allocation = 0; allocation < std::ssize(held); ++allocation) {
      if (memory(allocation)) held[allocation] = memory(allocation).bytes();
    }
    int64_t rise = 0, highest = 0;
    const auto allocate = [&](int allocation) {
      if (held[allocation] >= 0) return;
      held[allocation] = lies_in_arena(allocation) ? 0 : graph_.allocations[allocation].bytes;
      rise += held[allocation];
    };
    for (const Plan::Step& step : std::span(plan_.steps).subspan(next_, plan_.end_of_updates - next_)) {
      for (const Plan::Access& input : step.inputs) allocate(input.allocation);
      for (const Plan::Access& output : step.outputs) {
        if (output.reuses >= 0 && held[output.allocation] < 0) std::swap(held[output.allocation], held[output.reuses]);
        allocate(output.allocation);
      }
      highest = std::max(highest, rise);
      for (int allocation : step.frees) rise -= std::max<int64_t>(0, std::exchange(held[allocation], -1));
    }
    return highest;
  }

  void run_step(const Task& task, Plan::Step& step) {
    if (task.op() == Op::Collective) return start_collective(task, step);
    const FailureRef failure = taint_of(step);
    if (!failure) return record_result(step, attempt(task, step));
    try {
      if (step.outputs.size() > 1) return run_untainted_outputs(task, step, failure);
    } catch (const std::bad_alloc&) {
      // Nothing has run, so all outputs are lost together.
    }
    record_result(step, failure);
  }

  // After one is left out, a later one would meet the wrong collective of the other processes. None starts after
  // any failure, tainted or not: the caller will see the error and repeat the step, with all of its collectives.
  void start_collective(const Task& task, Plan::Step& step) {
    FailureRef& lost = outcome_.lost_collective;
    if (!lost) lost = taint_of(step);
    if (!lost) lost = outcome_.failures.first();
    if (!lost) lost = attempt(task, step);
    // The backend goes on using this memory, so it must not move to be packed.
    const auto pin = [&](const Plan::Access& access) {
      if (const Batch::Slot* slot = live_slot(access.allocation)) ++slot->block->outside_users;
    };
    std::ranges::for_each(step.inputs, pin);
    std::ranges::for_each(step.outputs, pin);
    record_result(step, lost);
    if (lost) outcome_.failures.report_to_all(lost);
  }

  // Fusion must not spread an error: the outputs that do not depend on it get a kernel of their own.
  void run_untainted_outputs(const Task& task, const Plan::Step& step, const FailureRef& failure) {
    Flags tainted;
    for (const Plan::Access& input : step.inputs) tainted.push_back(taints_[input.allocation] != nullptr);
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
        InputAliases aliases;
        for (char* input : std::span(arguments.inputs, rest.inputs.size())) {
          const size_t o =
              std::find(arguments.outputs, arguments.outputs + rest.outputs.size(), input) - arguments.outputs;
          aliases.push_back(o < rest.outputs.size() ? o : -1);
        }
        engine_.prepare(rest, aliases)(arguments);
      };
      record_result(smaller, attempt(rest, smaller));
    }
    record_result(lost, failure);
  }

  void record_result(const Plan::Step& step, const FailureRef& failure) {
    for (const Plan::Access& output : step.outputs) failure ? skipped(output, failure) : wrote(output);
    if (failure) outcome_.failures.report(failure);
  }

  FailureRef attempt(const Task& task, Plan::Step& step) noexcept {
    FailureRef failure = catching(task, [&] {
      const std::shared_ptr<HostCall>& host = batch_.nodes[task.node].call;
      scratch_used_ = 0;
      step.kernel ? launch(step) : task.op() == Op::Wait ? host->wait() : call(step, *host);
      if (plan_.checks_guard_bytes) check_guard_bytes(step);
    });
    if (failure) outcome_.own_failures.report(failure);
    if (!failure && checks_) checks_->note_launch(next_, step);
    return failure;
  }

  // What `work` throws, as a failure of the task.
  FailureRef catching(const Task& task, const auto& work) noexcept {
    const Node& node = batch_.nodes[task.node];
    const uint64_t sequence = batch_.sequence(task.node);
    const auto fail = [&](Error::Kind kind, const char* message) -> FailureRef {
      const std::thread::id thread = task.op() == Op::Wait ? std::thread::id() : node.thread;
      try {
        const Error error(kind,
                          std::string(node.name) + ": " + message + (kind == kNoMemory.kind ? plan_.shortage : ""));
        return std::make_shared<const Failure>(Failure{error, sequence, thread});
      } catch (const std::bad_alloc&) {
        const std::lock_guard lock(spare_mutex_);
        spare_failure_->sequence = std::min(spare_failure_->sequence, sequence);
        return spare_failure_;
      }
    };
    try {
      work();
      return nullptr;
    } catch (const Error& error) {
      return fail(error.kind, error.what());
    } catch (const std::bad_alloc&) {
      return fail(kNoMemory.kind, kNoMemory.what());
    } catch (const std::exception& error) {
      return fail(Error::Kind::Runtime, error.what());
    }
  }

  void check_guard_bytes(const Plan::Step& step) {
    const auto is_intact = [&](const Plan::Access& access) { return memory(access.allocation).guards_are_intact(); };
    if (freed_damaged_memory() || !std::ranges::all_of(step.outputs, is_intact))
      throw Error(Error::Kind::Runtime, "the kernel wrote outside its memory");
    if (on_host_ && step.kernel && scratch_used_ > engine_.most_scratch(graph_.tasks[next_], threads_))
      throw Error(Error::Kind::Runtime, "the kernel took more scratch memory than the engine has said that it can");
  }

  // Gives the operands memory, and writes their addresses. False if the kernel then has nothing to do.
  bool locate(const Plan::Step& step, char** pointers, char* weight = nullptr) {
    char** next = pointers;
    for (size_t i = 0; i < step.inputs.size(); ++i) *next++ = weight && i == 1 ? weight : address(step.inputs[i]);
    for (const Plan::Access& output : step.outputs) {
      if (output.reuses >= 0 && !memory(output.allocation))
        memory(output.allocation) = std::move(memory(output.reuses));
      *next++ = address(output);
    }
    return !step.moves_memory || pointers[0] != pointers[1];
  }

  void run_kernel(Plan::Step& step, char* const* pointers, bool has_packed_weight = false,
                  const std::array<int64_t, 3>& pitches = {}) {
    const bool has_scratch = arena_ && step.scratch_offset >= 0;
    const ScratchRange scratch(has_scratch ? arena_.data() + step.scratch_offset : nullptr,
                               has_scratch ? step.scratch_bytes : 0);
    step.kernel({pointers, pointers + step.inputs.size(), batch_.scalars.data(), threads_, has_packed_weight, pitches,
                 checks_ ? open_checks::next_number() : 0, guard_});
    if (plan_.checks_guard_bytes) scratch_used_ = scratch.needed();
    if (scratch.needed() > step.scratch_needed) step.scratch_needed = scratch.needed();
  }

  void launch(Plan::Step& step) {
    if (step.takes_spaced_rows) return graph_.tasks[next_].op() == Op::Append ? append(step) : attend(step);
    SmallVector<char*, 8> pointers(step.inputs.size() + step.outputs.size());
    Block* const weight = step.weight_format ? weight_of(step) : nullptr;
    const bool is_packed = weight && read_as_weight(*weight, step.weight_format);
    if (!locate(step, pointers.begin(), weight ? weight->memory.data() : nullptr)) return;
    run_kernel(step, pointers.begin(), is_packed);
    ++outcome_.kernels_launched;
  }

  // The block that the step's input shows all of, if it is spaced with a row for each index of the first `dimensions`.
  Block* spaced_block(const Plan::Step& step, size_t input, size_t dimensions) const {
    const Plan::Access& access = step.inputs[input];
    const int slot = graph_.allocations[access.allocation].slot;
    Block* const block = slot >= 0 ? batch_.slots[slot].block : nullptr;
    if (!block || block->spacing.rows == 0) return nullptr;
    const View& view = graph_.tasks[next_].inputs[input].view;
    const int64_t rows = dimensions == 1 ? view.sizes[0] : view.sizes[0] * view.sizes[1];
    const bool is_whole = view.is_contiguous() && view.distinct_bytes() == block->bytes;
    const bool is_alone = std::ranges::count(step.inputs, access.allocation, &Plan::Access::allocation) == 1;
    return is_whole && is_alone && rows == block->spacing.rows ? block : nullptr;
  }

  void append(Plan::Step& step) {
    const Plan::Access& result = step.outputs[0];
    Block* const old = spaced_block(step, 0, 1);
    char* pointers[] = {old ? old->memory.data() : address(step.inputs[0]), address(step.inputs[1]), nullptr};
    std::array<int64_t, 3> pitches{old ? old->spacing.pitch : 0};
    const Batch::Slot* const joined = live_slot(result.allocation);
    if (joined && !joined->block->memory && !result.partial) {
      const bool dies = std::ranges::count(step.frees, step.inputs[0].allocation) > 0;
      place_appended(*joined->block, graph_.tasks[next_].outputs[0].view.sizes[0], dies ? old : nullptr);
      pointers[2] = joined->block->memory.data();
      pitches[2] = joined->block->spacing.pitch;
    } else {
      pointers[2] = address(result);
    }
    run_kernel(step, pointers, false, pitches);
    ++outcome_.kernels_launched;
  }

  void attend(Plan::Step& step) {
    SmallVector<char*, 8> pointers;
    std::array<int64_t, 3> pitches{};
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      const Block* const cache = i == 1 || i == 2 ? spaced_block(step, i, 2) : nullptr;
      pointers.push_back(cache ? cache->memory.data() : address(step.inputs[i]));
      if (cache) pitches[i] = cache->spacing.pitch;
    }
    for (const Plan::Access& output : step.outputs) pointers.push_back(address(output));
    run_kernel(step, pointers.begin(), false, pitches);
    ++outcome_.kernels_launched;
  }

  // The block that the step's second input is, if it is all of one that had its value before the batch.
  Block* weight_of(const Plan::Step& step) const {
    const Plan::Access& access = step.inputs[1];
    const Batch::Slot* const slot = live_slot(access.allocation);
    if (!slot || slot->fresh || !slot->block->memory) return nullptr;
    // A plan can be bound to a larger block, or another offset, with the same view.
    const bool is_whole = slot->origin + access.offset == 0 && slot->block->bytes == step.weight_format.plain_bytes();
    return is_whole ? slot->block : nullptr;
  }

  void call(const Plan::Step& step, HostCall& host) {
    std::vector<Memory*> inputs, outputs;
    for (const Plan::Access& input : step.inputs) inputs.push_back(&allocated(input.allocation));
    int64_t new_bytes = 0;  // which the host's own allocator will give
    for (const Plan::Access& output : step.outputs) {
      outputs.push_back(&plain_memory(output.allocation));
      if (!*outputs.back()) new_bytes += graph_.allocations[output.allocation].bytes;
    }
    check_room_for(new_bytes);
    host.run(inputs, outputs);
    ++outcome_.kernels_launched;
  }

  // The block that a live allocation is, if any.
  const Batch::Slot* live_slot(int allocation) const {
    const Allocation& found = graph_.allocations[allocation];
    return found.live && found.slot >= 0 ? &batch_.slots[found.slot] : nullptr;
  }

  void wrote(const Plan::Access& output) {
    if (has_taints_ && !output.partial) taints_[output.allocation] = nullptr;
    if (const Batch::Slot* slot = live_slot(output.allocation)) {
      slot->block->written.store(true, std::memory_order_relaxed);
      if (has_taints_ && !output.partial) slot->block->failure = nullptr;
    }
  }

  void skipped(const Plan::Access& output, const FailureRef& failure) {
    taint(output.allocation, failure);
    const Batch::Slot* slot = live_slot(output.allocation);
    if (!slot) return;
    if (slot->block->written && slot->first_write < failure->sequence) return outcome_.failures.report_to_all(failure);
    slot->block->failure = failure;
  }

  void note_stale_blocks() {
    const std::vector<BlockRef> blocks = batch_.slot_blocks();
    for (size_t slot = 0; slot < blocks.size(); ++slot) {
      outcome_.stale.erase(blocks[slot].get());
      if (taints_[slot] && !blocks[slot]->failure && live_slot(slot))
        outcome_.stale[blocks[slot].get()] = {blocks[slot], taints_[slot]};
    }
  }

  // Turns the deferred tasks into nodes. The temporaries that they use become blocks without a tensor. Memory moves
  // only at the end, so that this can run again if it throws.
  void carry_deferred() {
    std::vector<Node> nodes;
    std::vector<BlockRef> blocks = batch_.slot_blocks();
    blocks.resize(graph_.allocations.size());
    const auto operand = [&](const Use& use) {
      const int allocation = graph_.values[use.value].allocation;
      if (!blocks[allocation]) {
        blocks[allocation] = make_block(graph_.allocations[allocation].bytes);
        blocks[allocation]->live = false;
      }
      Operand result{blocks[allocation], use.view};
      result.view.offset += origin(allocation) / item_size(use.view.dtype);
      return result;
    };
    for (const Task& task : graph_.deferred) {
      const Plan::Step step = bare_step(graph_, task);
      if (const FailureRef failure = taint_of(step)) {
        record_result(step, failure);
        continue;
      }
      Node& node = nodes.emplace_back(Node{batch_.nodes[task.node].name, task.operation, {}, {}, {}, {}});
      node.origin = batch_.nodes[task.node].origin;
      for (const Use& input : task.inputs) node.inputs.push_back(operand(input));
      for (const Use& output : task.outputs) node.outputs.push_back(operand(output));
      for (int s = 0; s < info(task.op()).scalars; ++s) node.scalars.push_back(batch_.scalars[task.first_scalar + s]);
      for (Instruction& instruction : node.operation.program) {
        if (instruction.kind == Instruction::Kind::Scalar)
          node.scalars.push_back(batch_.scalars[std::exchange(instruction.index, node.scalars.size())]);
      }
    }
    if (checks_ && open_checks::any()) checks_->hand_back(blocks);
    for (size_t allocation = batch_.slots.size(); allocation < blocks.size(); ++allocation) {
      if (blocks[allocation]) blocks[allocation]->memory = std::move(temporaries_[allocation]);
    }
    for (const Node& node : nodes) node.outputs[0].block->deferred = true;
    outcome_.deferred = std::move(nodes);
  }

  Memory& memory(int allocation) {
    const int slot = graph_.allocations[allocation].slot;
    return slot >= 0 ? batch_.slots[slot].block->memory : temporaries_[allocation];
  }

  Memory& plain_memory(int allocation) {
    const int slot = graph_.allocations[allocation].slot;
    if (slot < 0) return temporaries_[allocation];
    Block& block = *batch_.slots[slot].block;
    block.make_plain();
    return block.memory;
  }

  Memory& allocated(int allocation) {
    Memory& result = plain_memory(allocation);
    if (result) return result;
    return result = lies_in_arena(allocation) ? Memory::borrow(arena_.data() + plan_.arena_offsets[allocation])
                                              : Memory::allocate(graph_.allocations[allocation].bytes);
  }

  bool lies_in_arena(int allocation) const { return arena_ && plan_.arena_offsets[allocation] >= 0; }

  int64_t origin(int allocation) const {
    const int slot = graph_.allocations[allocation].slot;
    return slot >= 0 ? batch_.slots[slot].origin : 0;
  }

  char* address(const Plan::Access& access) {
    return allocated(access.allocation).data() + origin(access.allocation) + access.offset;
  }

  Plan& plan_;
  const Graph& graph_;
  const Batch& batch_;
  const Engine& engine_;
  Outcome& outcome_;
  const bool on_host_ = engine_.uses_host_memory();
  int threads_ = 1;
  size_t next_ = 0;
  size_t first_parallel_ = 0, end_of_parallel_ = 0;
  Memory arena_;
  const std::span<Memory> temporaries_;
  const std::span<FailureRef> taints_;
  bool has_taints_ = false;
  std::shared_ptr<Failure> spare_failure_;  // for when there is no memory to describe one
  SpinLock spare_mutex_;
  FailureRef cancels_all_updates_;
  bool has_updated_ = false;
  int64_t scratch_used_ = 0;            // by the latest kernel, when there are guard bytes
  std::optional<CheckTracker> checks_;  // for an engine that runs behind the host
  CheckSet guard_ = 0;
};

}  // namespace

bool Turn::allows(bool is_host_call, int64_t nanoseconds) {
  if (steps_ == (is_host_call ? Steps::Kernels : Steps::HostCalls) || (waiting_ && *waiting_ > 0)) return false;
  if (!length_ || (unclocked_nanoseconds_ += nanoseconds) < kLongStep) return true;
  unclocked_nanoseconds_ = nanoseconds;
  const Clock::time_point now = Clock::now();
  if (!end_) end_ = now + *length_;
  return now <= *end_;
}

std::unique_ptr<Execution> Execution::of(Plan& plan, const Batch& batch, const Engine& engine, Outcome& outcome) {
  return std::make_unique<PlanRunner>(plan, batch, engine, outcome);
}

}  // namespace singa
