#include "graph/runtime/batch_queue.h"

#include "graph/plan/plan_cache.h"
#include "graph/runtime/open_checks.h"
#include "graph/runtime/recycling.h"
#include "graph/runtime/team.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"
#include "graph/support/spin_lock.h"

namespace singa {
namespace {

using batch_queue::counts;
using batch_queue::Signals;

// A flush lets go of its lock this often, for Ctrl-C.
constexpr std::chrono::milliseconds kTurn{200};
// Batches that have run lend their vectors to new ones, unless those have grown large.
constexpr int kMostSpares = 8;
constexpr size_t kMostSpareNodes = 2048;

// It owns its batches, and never allocates.
class List {
 public:
  QueuedBatch* front() const { return first_; }
  int size() const { return size_; }

  void push(std::unique_ptr<QueuedBatch> batch) {
    const std::lock_guard lock(mutex());
    QueuedBatch* const added = batch.release();
    added->next = nullptr;
    first_ ? void(last_->next = added) : void(first_ = added);
    last_ = added;
    ++size_;
  }

  std::unique_ptr<QueuedBatch> pop() {
    if (!first_) return nullptr;
    const std::lock_guard lock(mutex());
    QueuedBatch* const batch = first_;
    if (!batch) return nullptr;
    first_ = batch->next;
    --size_;
    return std::unique_ptr<QueuedBatch>(batch);
  }

  static SpinLock& mutex() { return fork_safe_mutex<List, SpinLock>(); }

 private:
  std::atomic<QueuedBatch*> first_{nullptr};
  QueuedBatch* last_ = nullptr;
  std::atomic<int> size_{0};
};

// The background thread leaves its batches `spent`. The nodes are in the cache of the thread that recorded them.
constinit List queued, spent, spares;

// Guarded by the executing lock.
struct Executing {
  PlanCache plans;
  std::shared_ptr<Flush> unfinished;  // its last batch is in the queue
  std::vector<Node> carried;
};
Executing& executing = never_destroyed<Executing>();

// The holder of the executing lock may need the interpreter's, so a fork cannot wait for it as it does for the others.
std::mutex executing_mutex;
std::atomic<int> waiting_threads{0};
std::atomic<bool> background_runs{false}, background_stopped{false};
bool forked = false;
bool inherited_busy_lock = false;  // only in a child that was forked without before_fork

void acquire() {
  if (executing_mutex.try_lock()) return;
  if (inherited_busy_lock) {
    framework.raise(Error(Error::Kind::Runtime,
                          "singa cannot be used in this process, which native code forked in the middle of a flush"));
  }
  framework.wait([] {
    ++waiting_threads;
    team::help_background([] { return background_runs.load(); });
    executing_mutex.lock();
    --waiting_threads;
  });
}

void release() {
  executing_mutex.unlock();
  if (queued.front() && !forked) team::wake_background();
}

void retire(std::unique_ptr<QueuedBatch> done) noexcept {
  if (const std::shared_ptr<TapeWindow> home = std::move(done->home)) return home->keep(std::move(done));
  const bool is_small = done->batch.nodes.capacity() <= kMostSpareNodes;
  recycle(done->batch.nodes);
  if (is_small && spares.size() < kMostSpares) spares.push(std::move(done));
}

void retire_spent() noexcept {
  while (std::unique_ptr<QueuedBatch> done = spent.pop()) retire(std::move(done));
}

double seconds_of(const auto& run) {
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// A failure of a GPU lasts, so it is left for the next read to raise.
void ignoring_errors(void (Engine::*action)()) {
  try {
    (engine().*action)();
  } catch (const Error&) {
  }
}

// Times the steps into the trace, if there is one, and names them to the profiler, if it is on.
Watcher watcher_for(const Plan& plan, const Batch& batch, FlushTrace* trace) {
  const bool profiling = framework.is_profiling();
  if (!trace && !profiling) return {};
  return [&plan, &batch, trace, profiling](size_t step, const std::function<void()>& run) {
    const std::function<void()> whole = [&] {
      run();
      ignoring_errors(&Engine::wait);
    };
    const double seconds =
        seconds_of([&] { profiling ? framework.profile(kernel_name(plan.graph.tasks[step], batch), whole) : whole(); });
    if (trace) {
      trace->kernels[step].seconds = seconds;
      trace->kernels[step].loops = rehearsal::take_loops();
    }
    if (profiling) charge_nodes(plan.graph.tasks[step], batch, seconds);
  };
}

// If this throws, the batch is as it was.
void prepare(QueuedBatch& next, FlushTrace* trace) {
  constexpr Settings kUnoptimized{.schedule = Schedule::Serial, .disabled = kAllPasses};
  Flush& flush = *next.flush;
  open_checks::settle_ended();
  flush.outcome.is_at_last_batch = !next.is_window;
  next.batch.threads = next.threads;
  next.batch.start(flush.outcome.stale);
  const auto find = [&] {
    const auto [plan, hit] =
        executing.plans.find(next.batch, next.passes_failed ? kUnoptimized : next.settings, engine());
    next.plan = &plan;
    flush.missed |= !hit;
  };
  if (trace) {
    trace->planning_seconds = seconds_of(find);
    trace->plan_hit = !flush.missed;
    trace->describing_seconds = seconds_of([&] { describe(*next.plan, next.batch, *trace); });
    if (trace->with_graphs) print_passes(next.batch, next.settings, engine(), *trace);
  } else {
    find();
  }
  next.execution = Execution::of(*next.plan, next.batch, engine(), flush.outcome);
  if (!next.is_window) ++(flush.missed ? counts.plan_misses : counts.plan_hits);
}

// Once a flush has used the pool, OpenMP's threads are left asleep. They do not survive a fork at all.
Helpers helpers_for(const QueuedBatch& next) {
  if (forked || next.flush->has_windows || rehearsal::threads > 0) return Helpers::Pool;
  return next.settings.enables(Pass::ParallelRegion) ? Helpers::OpenMp : Helpers::OpenMpForEachLoop;
}

// Runs the first batch, which has been prepared. Returns it once it is done.
std::unique_ptr<QueuedBatch> run_front(Turn& turn, const Watcher& watcher) {
  QueuedBatch& next = *queued.front();
  Flush& flush = *next.flush;
  flush.has_windows |= next.is_window;
  bool is_done = false;
  const auto run = [&] { is_done = next.execution->run(turn, next.threads, helpers_for(next), watcher); };
  next.is_window ? next.float_mode.run(run) : run();
  ignoring_errors(&Engine::submit);
  if (!is_done) return nullptr;
  next.execution.reset();
  executing.carried = std::exchange(flush.outcome.deferred, {});
  return queued.pop();
}

void complete(std::unique_ptr<QueuedBatch> last) {
  Flush& flush = *last->flush;
  flush.done = true;
  flush.outcome.stale.clear();
  open_checks::end_flush();
  counts.executed = last->batch.sequence(last->batch.nodes.size()) - 1;
  counts.carries_nothing = executing.carried.empty();
  counts.kernels_launched += flush.outcome.kernels_launched;
  if (flush.outcome.failures.first()) ++counts.failed_flushes;
  retire(std::move(last));
  executing.unfinished.reset();
  executing.plans.count_flush();
  bound_memory_pool();
}

// Runs the queue for one turn, or to the end of a flush. Only a flush's last batch is traced.
void advance(Signals signals, FlushTrace* trace) {
  Turn turn(Turn::Steps::All);
  if (signals == Signals::Handled && !trace) turn.limit_to(kTurn);
  while (QueuedBatch* const next = queued.front()) {
    retire_spent();
    FlushTrace* const own_trace = next->is_window ? nullptr : trace;
    try {
      if (!next->execution) prepare(*next, own_trace);
    } catch (const Error& error) {
      // A fault in a pass is raised once. The next attempt runs the batch as it was recorded, so that it is not lost.
      next->passes_failed = true;
      framework.raise(error);
    }
    std::unique_ptr<QueuedBatch> done = run_front(turn, watcher_for(*next->plan, next->batch, own_trace));
    if (!done) return;
    if (!done->is_window) return complete(std::move(done));
    retire(std::move(done));
  }
}

// A window that cannot be planned is left for its flush, which raises the error.
void advance_windows(Turn turn, bool in_background, uint64_t through = UINT64_MAX) noexcept {
  for (QueuedBatch* next; (next = queued.front()) && next->is_window && next->batch.first_sequence <= through;) {
    if (in_background && (!next->is_for_background || waiting_threads > 0)) return;
    try {
      if (!next->execution) prepare(*next, nullptr);
      std::unique_ptr<QueuedBatch> done =
          run_front(turn, in_background ? Watcher() : watcher_for(*next->plan, next->batch, nullptr));
      if (!done) return;
      spent.push(std::move(done));
    } catch (const std::exception&) {
      next->is_for_background = false;
      return;
    }
  }
}

bool is_at_host_call() {
  const QueuedBatch* const next = queued.front();
  return next && next->is_for_background && next->execution && next->execution->is_at_host_call();
}

// PyTorch's kernels are left to the program's threads, because on this one they would start a second OpenMP team.
void run_in_background() noexcept {
  background_runs = true;
  if (waiting_threads == 0 && executing_mutex.try_lock()) {
    Turn turn(Turn::Steps::Kernels);
    turn.yield_to(waiting_threads);
    if (!background_stopped) advance_windows(turn, true);
    const bool is_stuck = is_at_host_call();
    executing_mutex.unlock();
    if (is_stuck) counts.waits_for_host_call = true;
  }
  background_runs = false;
}

// A thread that only reads is spared the errors of other threads, which their own reads raise.
FailureRef failure_to_raise(const Flush& flush) {
  const Failures& failures = flush.outcome.failures;
  return flush.drains ? failures.first() : failures.first_for(std::this_thread::get_id());
}

}  // namespace

void ExecutingLock::lock() {
  acquire();
  is_held_ = true;
}

void ExecutingLock::unlock() {
  is_held_ = false;
  release();
}

namespace batch_queue {

void connect() {
  List::mutex();
  pthread_atfork(nullptr, nullptr, [] {
    forked = true;
    waiting_threads = 0;
    background_runs = false;
    inherited_busy_lock = !std::unique_lock(executing_mutex, std::try_to_lock);
  });
}

bool is_forked_child() { return forked; }
void before_fork() { acquire(); }

void after_fork() {
  inherited_busy_lock = false;
  release();
}

void stop_background() {
  background_stopped = true;
  if (background_runs) const ExecutingLock waits_for_it;
}

std::unique_ptr<QueuedBatch> blank_batch() {
  std::unique_ptr<QueuedBatch> batch = spares.pop();
  if (!batch) return std::make_unique<QueuedBatch>();
  batch->passes_failed = false;
  return batch;
}

void push(std::unique_ptr<QueuedBatch> batch, std::shared_ptr<Flush> flush) noexcept {
  if (batch->batch.deferral != Batch::Deferral::None) counts.carries_nothing = false;
  if (batch->is_window && engine().uses_host_memory())
    team::size_pool(std::max(batch->threads, 1 + batch->is_for_background), run_in_background);
  if (flush) executing.unfinished = std::move(flush);
  queued.push(std::move(batch));
}

void hand_over() noexcept {
  team::wake_background();
  retire_spent();
}

void run_host_calls() {
  counts.waits_for_host_call = false;
  const ExecutingLock lock;
  if (is_at_host_call()) advance_windows(Turn(Turn::Steps::HostCalls), false);
}

bool is_empty() { return !queued.front(); }
std::vector<Node>& carried() { return executing.carried; }

void run_windows() noexcept {
  advance_windows(Turn(Turn::Steps::All), false);
  retire_spent();
}

bool run_windows_through(uint64_t sequence) noexcept {
  if (executing.unfinished) return false;
  advance_windows(Turn(Turn::Steps::All), false, sequence);
  return !queued.front() || queued.front()->batch.first_sequence > sequence;
}

FailureRef finish(ExecutingLock& lock, Signals signals, FlushTrace* trace) {
  FailureRef failure;
  while (queued.front()) {
    // Without a flush, there are only windows. Whichever thread next needs a value goes on with either.
    const std::shared_ptr<Flush> flush = executing.unfinished;
    const bool is_ours = flush.use_count() == 2;
    advance(signals, trace);
    while (flush ? !flush->done : queued.front() && !executing.unfinished) {
      lock.unlock();
      if (signals == Signals::Handled) framework.handle_signals();
      lock.lock();
      if (flush ? !flush->done : !executing.unfinished) advance(signals, nullptr);
    }
    if (is_ours && !failure) failure = failure_to_raise(*flush);
    trace = nullptr;
  }
  retire_spent();
  return failure;
}

bool run_aside(Batch& batch, const Settings& settings) {
  Outcome outcome;
  batch.start(outcome.stale);
  const auto [plan, hit] = executing.plans.find(batch, settings, engine());
  Turn turn(Turn::Steps::All);
  const bool is_done = Execution::of(plan, batch, engine(), outcome)->run(turn, 1, Helpers::Pool, {});
  counts.kernels_launched += outcome.kernels_launched;
  return is_done && !outcome.failures.first();
}

void drop_plans() {
  if (!queued.front() || !queued.front()->execution) executing.plans.clear();
}

}  // namespace batch_queue
}  // namespace singa
