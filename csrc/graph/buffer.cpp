#include "graph/buffer.h"

#include <chrono>
#include <optional>

#include "graph/accelerator.h"
#include "graph/executor.h"
#include "graph/fork.h"
#include "graph/plan_cache.h"
#include "graph/spare_nodes.h"
#include "graph/tape.h"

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
// A flush lets go of its lock this often, for Ctrl-C.
constexpr std::chrono::milliseconds kTurn{200};

using Lock = std::unique_lock<std::mutex>;
enum class Signals { Handled, Held };

// A batch that has begun to run. Whichever thread next needs a value goes on with it.
struct Flush {
  Batch batch;
  bool drains;
  const Plan* plan = nullptr;
  std::unique_ptr<Execution> execution{};
  std::map<std::thread::id, FailureRef> failures{};

  // A thread that only reads is spared the errors of other threads, which their own reads raise.
  FailureRef failure_to_raise() const {
    FailureRef first;
    for (const auto& [thread, failure] : failures) {
      if (drains || thread == std::thread::id() || thread == std::this_thread::get_id())
        first = earlier(first, failure);
    }
    return first;
  }
};

struct Recording {
  std::vector<Node> nodes;
  uint64_t sequence = 0;             // of the latest node
  Phase phase = Phase::WithoutGrad;  // the furthest that the nodes reach
  Stats stats;
};

// Guarded by the executing lock.
struct Executing {
  PlanCache plans;
  std::shared_ptr<Flush> unfinished;
  std::vector<Node> carried;
  int carries = 0;
  std::string (*locate)() = nullptr;  // set while a trace runs
  std::vector<FlushTrace> traces;
};

// Never destroyed: pending nodes hold the framework's objects, which may be gone at exit.
Recording& recording = *new Recording;
Executing& executing = *new Executing;
Host host;
std::atomic<Settings> current_settings;
std::atomic<uint64_t> executed{0};  // the latest node that has run
std::atomic<int64_t> held_bytes{0};
std::atomic<int64_t> failures{0};
bool forked = false;

std::mutex& recording_mutex() { return fork_safe_mutex<Recording>(); }
std::mutex& executing_mutex() { return fork_safe_mutex<Executing>(); }

Lock lock_executing() {
  std::unique_lock lock(executing_mutex(), std::try_to_lock);
  if (!lock) host.wait([&] { lock.lock(); });
  return lock;
}

// A flush that does not `drain` the buffer may defer work, but not that for the `wanted` block.
std::optional<Batch> take_batch(bool drain, const Block* wanted) {
  std::lock_guard lock(recording_mutex());
  const size_t count = recording.nodes.size(), carried = executing.carried.size();
  if (count + carried == 0) return {};
  std::vector<Node> nodes = std::exchange(recording.nodes, {});
  nodes.insert(nodes.begin(), std::make_move_iterator(executing.carried.begin()),
               std::make_move_iterator(executing.carried.end()));
  executing.carried.clear();
  recording.nodes.reserve(count);
  held_bytes = 0;

  const bool awaits_backward = std::exchange(recording.phase, Phase::WithoutGrad) == Phase::Forward;
  executing.carries = carried > 0 && !awaits_backward ? executing.carries + 1 : 0;
  auto deferral = awaits_backward ? Batch::Deferral::Any
                  : carried > 0   ? Batch::Deferral::Carried
                                  : Batch::Deferral::None;
  if (drain || executing.carries > kMostCarries) deferral = Batch::Deferral::None;
  return Batch(std::move(nodes), carried, recording.sequence - count + 1, deferral, wanted);
}

double seconds_of(const std::function<void()>& run) {
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// A failure of the accelerator lasts, so it is left for the next read to raise.
void nudge(void (Accelerator::*action)()) {
  try {
    if (accelerator) (accelerator->*action)();
  } catch (const Error&) {
  }
}

// Times the steps into the trace, if there is one, and names them to the profiler, if it is on.
Watcher watcher_for(const Plan& plan, const Batch& batch, FlushTrace* trace) {
  const bool profiling = host.is_profiling();
  if (!trace && !profiling) return {};
  return [&plan, &batch, trace, profiling](size_t step, const std::function<void()>& run) {
    const std::function<void()> whole = [&] { run(), nudge(&Accelerator::wait); };
    const double seconds =
        seconds_of([&] { profiling ? host.profile(kernel_name(plan.graph.tasks[step], batch), whole) : whole(); });
    if (trace) trace->kernels[step].seconds = seconds;
  };
}

// Runs the unfinished flush for one turn, or to its end.
void advance(Signals signals, FlushTrace* trace) {
  Flush& flush = *executing.unfinished;
  using Clock = Execution::Clock;
  const auto deadline = signals == Signals::Handled && !trace ? Clock::now() + kTurn : Clock::time_point::max();
  // The threads of an OpenMP team do not survive a fork, and waiting for them would hang.
  std::optional<Outcome> outcome =
      flush.execution->run_until(deadline, forked ? 1 : host.threads(), watcher_for(*flush.plan, flush.batch, trace));
  nudge(&Accelerator::submit);
  if (!outcome) return;
  flush.execution.reset();
  flush.failures = std::move(outcome->failures);
  executing.carried = std::move(outcome->deferred);
  executed = flush.batch.sequence(flush.batch.nodes.size()) - 1;
  recycle(std::move(flush.batch.nodes));
  executing.unfinished.reset();
  bound_memory_pool();
  if (!flush.failures.empty()) ++failures;
  std::lock_guard lock(recording_mutex());
  recording.stats.kernels_launched += outcome->kernels_launched;
}

// Returns with the lock held and no flush unfinished. The failure is the first that no other thread waits to raise.
FailureRef finish(Lock& lock, Signals signals, FlushTrace* trace = nullptr) {
  FailureRef failure;
  while (const std::shared_ptr<Flush> flush = executing.unfinished) {
    const bool is_ours = flush.use_count() == 2;
    advance(signals, trace);
    while (flush->execution) {
      lock.unlock();
      host.handle_signals();
      lock = lock_executing();
      if (flush->execution) advance(signals, nullptr);
    }
    if (is_ours && !failure) failure = flush->failure_to_raise();
  }
  return failure;
}

FailureRef run_pending(Lock& lock, const char* reason, bool drain, const Block* wanted, Signals signals) {
  const FailureRef older = finish(lock, signals);
  std::optional<Batch> batch = take_batch(drain, wanted);
  if (!batch) return older;
  auto flush = std::make_shared<Flush>(Flush{std::move(*batch), drain});
  std::optional<PlanCache::Result> found;
  const double planning_seconds =
      seconds_of([&] { found.emplace(executing.plans.find(flush->batch, settings(), host.engine)); });
  const auto [plan, hit] = *found;
  FlushTrace* trace = executing.locate ? &executing.traces.emplace_back() : nullptr;
  if (trace) {
    trace->reason = reason, trace->line = executing.locate();
    trace->plan_hit = hit, trace->planning_seconds = planning_seconds;
    describe(plan, flush->batch, *trace);
  }
  flush->plan = &plan;
  flush->execution = Execution::of(plan, flush->batch, host.engine);
  executing.unfinished = std::move(flush);
  {
    std::lock_guard counting(recording_mutex());
    ++(hit ? recording.stats.plan_hits : recording.stats.plan_misses);
    ++recording.stats.flushes[reason];
  }
  const FailureRef newer = finish(lock, signals, trace);
  return older ? older : newer;
}

Memory allocate(int64_t bytes) {
  try {
    return Memory::allocate(bytes);
  } catch (const Error& error) {
    host.raise(error);
    throw;
  }
}

void cut(const char* reason, bool drain, Signals signals = Signals::Handled) {
  Lock lock = lock_executing();
  if (const auto failure = run_pending(lock, reason, drain, nullptr, signals)) host.raise(failure->error);
}

void append(std::span<Node> nodes) {
  const Phase phase = host.phase();
  size_t count;
  {
    std::lock_guard lock(recording_mutex());
    for (Node& node : nodes) {
      Capture::observe(node);
      node.thread = std::this_thread::get_id();
      const uint64_t sequence = ++recording.sequence;
      for (const Operand& input : node.inputs) input.block->last_use = sequence;
      for (const Operand& output : node.outputs) {
        Block& block = *output.block;
        if (block.last_write == 0 && !block.written) block.first_write = sequence;
        block.last_use = block.last_write = sequence;
        block.stamp.store(0, std::memory_order_relaxed);
      }
      recording.nodes.push_back(std::move(node));
    }
    recording.phase = std::max(recording.phase, phase);
    recording.stats.ops_recorded += nodes.size();
    count = recording.nodes.size();
  }
  if (settings().schedule == Schedule::Eager) return cut("eager", true);
  if (count < kHardNodes && held_bytes < kHardHeldBytes) return;
  const int allowance = phase == Phase::Backward ? kBackwardAllowance : 1;
  if (count >= kHardNodes * allowance) return cut("op_limit", false);
  if (held_bytes >= kHardHeldBytes * allowance) return cut("byte_limit", false);
}

}  // namespace

void connect(const Host& connected) {
  host = connected;
  recording_mutex();
  executing_mutex();
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

void record(Node node) { append({&node, 1}); }
void record_all(std::vector<Node> nodes) { append(nodes); }

void flush(const char* reason) {
  Capture::note_host_effect();
  cut(reason, true);
}

void synchronize(const char* reason) {
  flush(reason);
  try {
    if (accelerator) accelerator->wait();
  } catch (const Error& error) {
    host.raise(error);
  }
}

void run_recorded(const char* reason) { cut(reason, false, Signals::Held); }

void end_of_step() {
  std::unique_lock lock(recording_mutex());
  if (recording.nodes.size() < kSoftNodes && held_bytes < kSoftHeldBytes) return;
  lock.unlock();
  flush("optimizer_step");
}

char* read(Block& block, const char* reason) {
  Capture::note_host_effect();
  Lock lock = lock_executing();
  // First, because the flush has taken the deferred work over, and may still read the block.
  if (const auto failure = finish(lock, Signals::Handled)) host.raise(failure->error);
  std::unique_lock recording_lock(recording_mutex());
  const bool pending = block.last_write > executed || block.deferred;
  recording_lock.unlock();
  if (const auto failure = pending ? run_pending(lock, reason, false, &block, Signals::Handled) : nullptr)
    host.raise(failure->error);
  if (block.failure) host.raise(block.failure->error);
  if (!block.memory) block.memory = allocate(block.bytes);
  block.written = true;
  return block.memory.data();
}

char* claim_unused(Block& block) {
  Capture::note_host_effect();
  std::unique_lock lock(recording_mutex());
  Memory memory;
  if (block.last_use == 0 && !block.memory) {
    lock.unlock();  // an accelerator may wait
    memory = allocate(block.bytes);
    lock.lock();
  }
  if (block.last_use != 0) return nullptr;
  if (!block.memory) block.memory = std::move(memory);
  block.written = true;
  return block.memory.data();
}

Memory surrender(Block& block) {
  Lock lock = lock_executing();
  if (const auto failure = finish(lock, Signals::Held)) host.raise(failure->error);
  const auto reads_it = [&](const Node& node) {
    return std::ranges::any_of(node.inputs, [&](const Operand& input) { return input.block.get() == &block; });
  };
  Memory copy;
  if (std::ranges::any_of(executing.carried, reads_it)) {
    copy = allocate(block.bytes);
    std::copy_n(block.memory.data(), block.bytes, copy.data());
  }
  return std::exchange(block.memory, std::move(copy));
}

void expect_backward() {
  std::lock_guard lock(recording_mutex());
  recording.phase = std::max(recording.phase, Phase::Forward);
}

void release(BlockRef block) {
  if (block.use_count() > 1 && block->written && !block->settled) held_bytes += block->bytes;
  block->live = false;
}

bool has_failed(Block& block) {
  const auto lock = lock_executing();
  return block.failure != nullptr;
}

int64_t failure_count() { return failures; }

Settings settings() { return current_settings.load(std::memory_order_relaxed); }
void configure(const Settings& settings) { current_settings = settings; }

void start_trace(std::string (*locate)()) {
  const auto lock = lock_executing();
  if (executing.locate) host.raise(Error(Error::Kind::Runtime, "torch.singa.explain is already running"));
  executing.locate = locate;
}

std::vector<FlushTrace> stop_trace() {
  const auto lock = lock_executing();
  executing.locate = nullptr;
  return std::exchange(executing.traces, {});
}

Stats stats() {
  std::lock_guard lock(recording_mutex());
  return recording.stats;
}

void reset_stats() {
  std::lock_guard lock(recording_mutex());
  recording.stats = {};
}

void count_fallback(const char* name) {
  std::lock_guard lock(recording_mutex());
  ++recording.stats.fallbacks[name];
}

}  // namespace singa::buffer
