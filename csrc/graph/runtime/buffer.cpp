#include "graph/runtime/buffer.h"

#include "graph/runtime/batch_queue.h"
#include "graph/runtime/caches.h"
#include "graph/runtime/dependency_slice.h"
#include "graph/runtime/engine.h"
#include "graph/runtime/observers.h"
#include "graph/runtime/open_checks.h"
#include "graph/runtime/recording.h"
#include "graph/runtime/thread_turns.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"
#include "graph/support/spin_lock.h"

namespace singa::buffer {
namespace {

// The buffer flushes at the end of an optimizer step past the soft bounds, and anywhere past the
// hard ones. A node takes about 1 KiB. Held bytes are new memory that only buffered nodes keep alive,
// such as uploaded batches that eager would have freed.
constexpr size_t kSoftNodes = 512;
constexpr size_t kHardNodes = 16384;
constexpr int64_t kSoftHeldBytes = 16 << 20;
constexpr int64_t kHardHeldBytes = 128 << 20;
// A cut in the middle of backward costs the most, so the hard bounds are wider there.
constexpr int kBackwardAllowance = 2;
// Deferred work is planned with each flush, so it waits for backward through this many and no more.
constexpr int kMostCarries = 8;

using batch_queue::counts;
using batch_queue::Signals;

// Guarded by the executing lock.
struct Executing {
  int carries = 0;
  FailureRef unraised;                // of an earlier step, for the next read
  std::string (*locate)() = nullptr;  // set while a trace runs
  bool traces_graphs = false;
  std::vector<FlushTrace> traces;
};
Executing& executing = never_destroyed<Executing>();
ThreadTurns& turns = never_destroyed<ThreadTurns>();
std::atomic<Settings> current_settings;
std::atomic<int64_t> held_bytes{0};
std::atomic<bool> has_unraised{false};

int64_t& count_of(std::map<std::string, int64_t, std::less<>>& counts, std::string_view name) {
  const auto found = counts.find(name);
  return found != counts.end() ? found->second : counts[std::string(name)];
}

// A flush that does not `drain` the buffer may defer work, but not that for the `wanted` block.
bool queue_last_batch(const char* reason, bool drain, const Block* wanted) {
  std::vector<Node>& carried = batch_queue::carried();
  if (recording.nodes.empty() && carried.empty() && !recording.flush) return false;
  const int carries = !carried.empty() && recording.phase != Phase::Forward ? executing.carries + 1 : 0;
  const Batch::Deferral deferral = drain || carries > kMostCarries ? Batch::Deferral::None : usual_deferral();
  int64_t& flushes = count_of(recording.stats.flushes, reason);
  std::unique_ptr<QueuedBatch> last = take_nodes(carried, deferral, wanted);
  recording.flush->drains = drain;
  batch_queue::push(std::move(last), std::exchange(recording.flush, nullptr));
  ++flushes;
  executing.carries = carries;
  flushed = recording.sequence;
  recording.windows = {};
  if (!is_forked_child()) turns.pass_on();
  recording.phase = Phase::WithoutGrad;
  recording.may_fail = false;
  recording.first_update = recording.last_update = 0;
  held_bytes = 0;
  return true;
}

// Returns with the lock held and the queue empty.
FailureRef finish_queue(ExecutingLock& lock, Signals signals, FlushTrace* trace = nullptr) {
  const FailureRef failure = batch_queue::finish(lock, signals, trace);
  if (!executing.unraised) return failure;
  has_unraised = false;
  return std::exchange(executing.unraised, nullptr);
}

// Runs `work`, which returns a failure or null, and raises that. The host's own memory may run out on the way too.
void raising(const auto& work) {
  FailureRef failure;
  try {
    failure = work();
  } catch (const std::bad_alloc&) {
    framework.raise(Error(Error::Kind::OutOfMemory, "singa out of memory on the host. Recorded work stays pending."));
  }
  if (failure) framework.raise(failure->error);
}

FailureRef run_pending(ExecutingLock& lock, const char* reason, bool drain, const Block* wanted, Signals signals) {
  const FailureRef older = finish_queue(lock, signals);
  FailureRef newer;
  try {
    if (const std::lock_guard held(recording_mutex()); !queue_last_batch(reason, drain, wanted)) return older;
    FlushTrace* trace = executing.locate ? &executing.traces.emplace_back() : nullptr;
    if (trace) {
      trace->with_graphs = executing.traces_graphs;
      trace->reason = reason;
      trace->line = executing.locate();
    }
    newer = finish_queue(lock, signals, trace);
  } catch (const std::bad_alloc&) {
    if (!older) throw;  // that one would not be raised again
  }
  return older ? older : newer;
}

auto raising_errors(const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    framework.raise(error);
    throw;
  }
}

Memory allocate(int64_t bytes) {
  return raising_errors([&] { return Memory::allocate(bytes); });
}

// What a flush's caller does about the checks that a GPU has not answered yet.
enum class Checks { LeftOpen, Awaited, AwaitedWithAllWork };

// Adds the failures of checks to that of a flush. Needs the executing lock.
FailureRef with_checks(const FailureRef& failure, Checks checks, bool drain) {
  if (checks != Checks::LeftOpen && open_checks::are_of_ended_flush()) {
    // The caller is about to wait for everything, so this is its only wait.
    if (checks == Checks::AwaitedWithAllWork) raising_errors([] { engine().wait(); });
    open_checks::settle_ended();
  }
  return earlier(open_checks::take_unraised_failure(drain), failure);
}

void settle_ended_checks() {
  if (!open_checks::are_of_ended_flush()) return;
  const ExecutingLock lock;
  open_checks::settle_ended();
}

void cut(const char* reason, bool drain, Signals signals = Signals::Handled, Checks checks = Checks::Awaited) {
  const ThreadTurns::Flushing flushing(turns);
  ExecutingLock lock;
  raising([&] { return with_checks(run_pending(lock, reason, drain, nullptr, signals), checks, drain); });
}

void report_flush(const char* reason) {
  if (const auto observer = observers::after_flush.load(std::memory_order_relaxed)) observer(reason);
}

void drain_buffer(const char* reason, Checks checks) {
  Capture::note_host_effect();
  const uint64_t before = flushed;
  cut(reason, true, Signals::Handled, checks);
  if (flushed != before) report_flush(reason);
}

void run_and_wait(const char* reason) {
  const uint64_t before = flushed;
  cut(reason, true, Signals::Handled, Checks::AwaitedWithAllWork);
  raising_errors([] { engine().wait(); });
  if (flushed != before) report_flush(reason);
}

// An optimizer's work, or a write in place without gradients after backward, as in a hand-written step.
bool is_update(const Node& node, Phase phase) {
  if (phase != Phase::WithoutGrad) return false;
  if (in_optimizer_step) return true;
  // It must not matter whether a window has written the block by now.
  const auto has_value = [](const Operand& output) {
    return output.block->first_write <= flushed && output.block->written;
  };
  return recording.phase == Phase::Backward && std::ranges::any_of(node.outputs, has_value);
}

// Whether the nodes begin a forward pass with parameters whose pending update may fail. Needs the recording lock.
bool follows_risky_step(std::span<const Node> nodes, Phase phase) {
  if (phase != Phase::Forward || recording.last_update == 0) return false;
  const auto is_updated = [](const Operand& input) {
    return input.block->last_write >= recording.first_update && input.block->last_write <= recording.last_update;
  };
  return std::ranges::any_of(nodes, [&](const Node& node) { return std::ranges::any_of(node.inputs, is_updated); });
}

// A loop that has read its loss before backward will do so again, and only a graph without backward defers.
bool follows_early_read(Phase phase) {
  return phase == Phase::Forward && recording.phase == Phase::Backward && !counts.carries_nothing;
}

// In one graph, a failed step would take the next ones along. Raising its error now would cost the program one too, so
// that waits. The step ends with the node numbered `last_update`.
void run_previous_step(uint64_t last_update) {
  ExecutingLock lock;
  raising([&]() -> FailureRef {
    const FailureRef failure =
        with_checks(run_pending(lock, "next_step", false, nullptr, Signals::Held), Checks::Awaited, false);
    if (!failure || failure->sequence > last_update) return failure;
    executing.unraised = failure;
    has_unraised = true;
    return nullptr;
  });
}

Origin current_origin() {
  const auto ask = [](const std::atomic<uint32_t (*)()>& observer) {
    const auto function = observer.load(std::memory_order_relaxed);
    return function ? function() : 0;
  };
  return {ask(observers::call_site), ask(observers::interval)};
}

void flush_past_bounds(size_t count, Phase phase) {
  if (count < kHardNodes && held_bytes < kHardHeldBytes) return;
  const int allowance = phase == Phase::Backward ? kBackwardAllowance : 1;
  if (count >= kHardNodes * allowance) return cut("op_limit", false, Signals::Handled, Checks::LeftOpen);
  if (held_bytes >= kHardHeldBytes * allowance) return cut("byte_limit", false, Signals::Handled, Checks::LeftOpen);
}

void wait_for_turn() {
  framework.wait([] {
    std::unique_lock lock(recording_mutex());
    turns.wait(lock, recording.sequence);
  });
}

void append(std::span<Node> nodes) {
  const Phase phase = framework.phase();
  const Origin origin = current_origin();
  const Settings now = settings();
  if (counts.waits_for_host_call.load(std::memory_order_relaxed)) batch_queue::run_host_calls();
  size_t count;
  bool uses_shared_memory = false;
  {
    std::unique_lock lock(recording_mutex());
    // A training step is recorded by the program's thread and by autograd's.
    if (!turns.try_take() && std::max(phase, recording.phase) == Phase::WithoutGrad && !is_forked_child()) {
      lock.unlock();
      wait_for_turn();
      lock.lock();
    }
    if (follows_risky_step(nodes, phase) || follows_early_read(phase)) {
      const uint64_t last_update = recording.last_update > 0 ? recording.last_update : recording.sequence;
      lock.unlock();
      run_previous_step(last_update);
      lock.lock();
    }
    // What can throw comes first, so that the nodes are recorded whole or not at all.
    if (!nodes.empty() && recording.windows.is_due_before(nodes[0])) cut_window(lock);
    const size_t needed = recording.nodes.size() + nodes.size();
    if (needed > recording.nodes.capacity()) recording.nodes.reserve(std::max(needed, 2 * recording.nodes.size()));
    Capture::observe(nodes);
    recording.phase = std::max(recording.phase, phase);
    const bool may_become_window = recording.phase == Phase::WithoutGrad && Capture::is_running();
    for (Node& node : nodes) {
      node.thread = std::this_thread::get_id();
      node.origin = origin;
      node.is_update = is_update(node, phase);
      recording.may_fail |= can_fail(node.operation.op);
      const uint64_t sequence = ++recording.sequence;
      if (node.is_update && recording.may_fail && std::exchange(recording.last_update, sequence) == 0)
        recording.first_update = sequence;
      for (const Operand& input : node.inputs) uses_shared_memory |= note_use(*input.block, sequence);
      for (const Operand& output : node.outputs) {
        note_write(*output.block, sequence, sequence);
        uses_shared_memory |= note_use(*output.block, sequence);
      }
      // The rule does not see the nodes of a tape's window, so it must not see their capture.
      if (!may_become_window || node.is_update || is_host_call(node.operation.op))
        recording.windows.add(node, recording.phase != Phase::WithoutGrad, now.short_windows);
      recording.nodes.push_back(std::move(node));
    }
    count = pending_count();
    recording.stats.ops_recorded += nodes.size();
  }
  if (uses_shared_memory) return run_and_wait("shared_memory");
  if (now.schedule == Schedule::Eager) return cut("eager", true);
  flush_past_bounds(count, phase);
}

}  // namespace

void connect(const Host& host) {
  framework = host;
  batch_queue::connect();
  recording_mutex();
}

void before_fork() { batch_queue::before_fork(); }
void after_fork() { batch_queue::after_fork(); }
bool is_forked_child() { return batch_queue::is_forked_child(); }
void stop_background() { batch_queue::stop_background(); }

void record(Node node) { append({&node, 1}); }
void record_all(std::vector<Node> nodes) { append(nodes); }

void record_window(TapeWindow& window, const std::vector<Tape::Binding>& given) {
  if (counts.waits_for_host_call.load(std::memory_order_relaxed)) batch_queue::run_host_calls();
  if (const std::optional<size_t> count = queue_tape(window, given)) {
    batch_queue::hand_over();
    return flush_past_bounds(*count, Phase::WithoutGrad);
  }
  end_window();
  record_all(window.tape().play(given));
  end_window();
}

void flush(const char* reason) { drain_buffer(reason, Checks::Awaited); }

void synchronize(const char* reason) {
  Capture::note_host_effect();
  run_and_wait(reason);
}

void run_recorded(const char* reason) { cut(reason, false, Signals::Held); }

void begin_step() { in_optimizer_step = true; }

void end_of_step() {
  in_optimizer_step = false;
  std::unique_lock lock(recording_mutex());
  const bool must_raise = has_unraised || open_checks::have_unraised_failure();
  if (!must_raise && recording.sequence - flushed < kSoftNodes && held_bytes < kSoftHeldBytes) return;
  lock.unlock();
  drain_buffer("optimizer_step", Checks::LeftOpen);
}

char* read(Block& block, const char* reason) {
  Capture::note_host_effect();
  const ThreadTurns::Flushing flushing(turns);
  ExecutingLock lock;
  // First, because the flush has taken the deferred work over, and may still read the block.
  raising([&] { return finish_queue(lock, Signals::Handled); });
  std::unique_lock recording_lock(recording_mutex());
  const bool pending = block.last_write > counts.executed || block.deferred;
  recording_lock.unlock();
  raising([&] {
    const FailureRef failure = pending ? run_pending(lock, reason, false, &block, Signals::Handled) : nullptr;
    return with_checks(failure, Checks::AwaitedWithAllWork, false);
  });
  if (block.failure) framework.raise(block.failure->error);
  raising_errors([&] { block.make_plain(); });
  ++block.outside_users;
  if (!block.memory) block.memory = allocate(block.bytes);
  block.written = true;
  char* const data = block.memory.data();
  lock.unlock();
  if (pending) report_flush(reason);
  return data;
}

char* read_from_window(Block& block, const char* reason) {
  Capture::note_host_effect();
  {
    const ExecutingLock lock;
    std::unique_lock recording_lock(recording_mutex());
    const std::shared_ptr<Flush> flush = recording.flush;
    const uint64_t last_use = block.last_use;
    const bool is_in_window = flush && last_use <= recording.sequence - recording.nodes.size();
    recording_lock.unlock();
    // An error is raised by the end of its flush.
    if (is_in_window && engine().uses_host_memory() && batch_queue::run_windows_through(last_use) &&
        !flush->outcome.failures.first() && !executing.unraised && !block.failure && !block.deferred && block.memory) {
      raising_errors([&] { block.make_plain(); });
      ++block.outside_users;
      recording_lock.lock();
      recording.known_through = std::max(recording.known_through, last_use);
      return block.memory.data();
    }
  }
  return read(block, reason);
}

std::optional<int64_t> read_ahead(const Operand& number) {
  // A GPU's windows are launched as they are recorded, so there is little left for it to skip.
  if (!engine().uses_host_memory()) return {};
  Capture::note_host_effect();
  ExecutingLock lock;
  std::optional<int64_t> value;
  raising([&]() -> FailureRef {
    if (const FailureRef failure = finish_queue(lock, Signals::Handled)) return failure;
    std::unique_lock recording_lock(recording_mutex());
    if (!batch_queue::is_empty() || (recording.flush && recording.flush->outcome.failures.first())) return nullptr;
    DependencySlice slice = slice_for(*number.block, recording.nodes, recording.sequence - recording.nodes.size() + 1);
    if (slice.nodes.empty()) return nullptr;
    slice.result->live = true;
    Batch batch;
    std::vector<Node> none;
    batch.take(none, slice.nodes, recording.sequence, Batch::Deferral::None, nullptr);
    recording_lock.unlock();
    // Pending nodes still need the blocks that it reads, even those that no tensor points to.
    for (Batch::Slot& slot : batch.slots) slot.live |= slot.block->written;
    if (batch_queue::run_aside(batch, settings()))
      value = *reinterpret_cast<const int64_t*>(slice.result->memory.data() + number.view.byte_offset());
    return nullptr;
  });
  return value;
}

char* settle(Block& block, const char* reason) {
  std::unique_lock lock(recording_mutex());
  const bool may_be_in_use = block.last_use > counts.executed || !counts.carries_nothing;
  lock.unlock();
  if (may_be_in_use || !engine().uses_host_memory()) run_and_wait(reason);
  return read(block, reason);
}

char* claim_unused(Block& block) {
  Capture::note_host_effect();
  std::unique_lock lock(recording_mutex());
  Memory memory;
  if (block.last_use == 0 && !block.memory) {
    lock.unlock();  // a GPU may wait
    memory = allocate(block.bytes);
    lock.lock();
  }
  if (block.last_use != 0) return nullptr;
  if (!block.memory) block.memory = std::move(memory);
  block.written = true;
  return block.memory.data();
}

Memory extract_memory(Block& block) {
  ExecutingLock lock;
  raising([&] { return finish_queue(lock, Signals::Held); });
  raising_errors([&] { block.make_plain(); });
  const auto reads_it = [&](const Node& node) {
    return std::ranges::any_of(node.inputs, [&](const Operand& input) { return input.block.get() == &block; });
  };
  Memory copy;
  if (std::ranges::any_of(batch_queue::carried(), reads_it)) {
    copy = allocate(block.bytes);
    std::copy_n(block.memory.data(), block.bytes, copy.data());
  }
  block.borrowed = false;
  return std::exchange(block.memory, std::move(copy));
}

void expect_backward() {
  std::lock_guard lock(recording_mutex());
  recording.phase = std::max(recording.phase, Phase::Forward);
}

void release(BlockRef block) {
  if (block->borrowed) return;
  // Once a flush has used it, keeping it until the next one adds nothing to the memory in use.
  if (block->first_use_of_upload.load(std::memory_order_relaxed) > flushed) held_bytes += block->bytes;
  block->live.store(false, std::memory_order_release);
}

bool has_failed(Block& block) {
  const ExecutingLock lock;
  open_checks::settle_ended();
  return block.failure != nullptr;
}

int64_t failure_count() {
  settle_ended_checks();
  return counts.failed_flushes;
}

void empty_caches() {
  const ExecutingLock lock;
  batch_queue::drop_plans();
  empty_registered_caches();
  empty_memory_pool();
}

Settings settings() { return current_settings.load(std::memory_order_relaxed); }

void configure(const Settings& settings) {
  current_settings = settings;
  use_guard_bytes(settings.guard_bytes);
}

void start_trace(std::string (*locate)(), bool with_graphs) {
  const ExecutingLock lock;
  if (executing.locate) framework.raise(Error(Error::Kind::Runtime, "torch.singa.explain is already running"));
  executing.locate = locate;
  is_tracing = true;
  executing.traces_graphs = with_graphs;
}

std::vector<FlushTrace> stop_trace() {
  const ExecutingLock lock;
  executing.locate = nullptr;
  is_tracing = false;
  return std::exchange(executing.traces, {});
}

Stats stats() {
  std::lock_guard lock(recording_mutex());
  Stats stats = recording.stats;
  stats.kernels_launched = counts.kernels_launched;
  stats.plan_hits = counts.plan_hits;
  stats.plan_misses = counts.plan_misses;
  return stats;
}

void reset_stats() {
  std::lock_guard lock(recording_mutex());
  recording.stats = {};
  counts.kernels_launched = counts.plan_hits = counts.plan_misses = 0;
}

void count_fallback(const char* name) {
  std::lock_guard lock(recording_mutex());
  ++count_of(recording.stats.fallbacks, name);
}

}  // namespace singa::buffer
