#include "graph/runtime/recording.h"

#include "graph/runtime/engine.h"
#include "graph/runtime/observers.h"

namespace singa::buffer {
namespace {

using batch_queue::counts;

// The threads of an OpenMP team do not survive a fork.
int thread_count() {
  if (const int rehearsed = rehearsal::threads.load(std::memory_order_relaxed)) return rehearsed;
  return is_forked_child() ? 1 : framework.threads();
}

void join_flush(QueuedBatch& batch) {
  if (!recording.flush) recording.flush = std::make_shared<Flush>();
  batch.flush = recording.flush.get();
  batch.settings = settings();
  batch.threads = thread_count();
  batch.is_window = batch.is_for_background = false;
}

void queue_window(std::unique_ptr<QueuedBatch> window, bool is_for_background) noexcept {
  window->is_window = true;
  window->float_mode = FloatMode();
  window->is_for_background = is_for_background;
  batch_queue::push(std::move(window));
  ++recording.stats.windows;
}

// The CPU's windows defer nothing. With one thread, or under the profiler, they wait for their flush.
bool has_background() { return !framework.is_profiling() && (thread_count() > 1 || settings().short_windows); }

void queue_window_on_cpu() {
  std::vector<Node> none;
  queue_window(take_nodes(none, Batch::Deferral::None, nullptr), has_background());
}

// A trace shows each flush as one graph, and a capture is one, as its replays are.
bool allows_windows() {
  // What a window stores for backward could not be recomputed.
  const bool must_fit = recording.phase != Phase::WithoutGrad && memory_budget() != kNoBudget;
  return settings().enables(Pass::Overlap) && !must_fit && !is_tracing && !is_forked_child() &&
         !Capture::is_running() && (counts.carries_nothing || !engine().uses_host_memory());
}

// False if a tape cannot be a window now.
bool cut_before_tape() {
  if (recording.phase != Phase::WithoutGrad || framework.phase() != Phase::WithoutGrad || in_optimizer_step ||
      recording.windows.has_stopped() || !engine().uses_host_memory() || !allows_windows())
    return false;
  if (!recording.nodes.empty()) queue_window_on_cpu();
  recording.windows.begin_next();
  return true;
}

}  // namespace

std::unique_ptr<QueuedBatch> take_nodes(std::vector<Node>& carried, Batch::Deferral deferral, const Block* wanted) {
  std::unique_ptr<QueuedBatch> taken = batch_queue::blank_batch();
  join_flush(*taken);
  taken->batch.take(carried, recording.nodes, recording.sequence - recording.nodes.size() + 1, deferral, wanted);
  return taken;
}

Batch::Deferral usual_deferral() {
  if (recording.phase == Phase::Forward) return Batch::Deferral::Any;
  return batch_queue::carried().empty() ? Batch::Deferral::None : Batch::Deferral::Carried;
}

// The CPU's windows run in the background. A GPU's are launched at once.
void cut_window(std::unique_lock<SpinLock>& recording_lock) {
  const bool on_cpu = engine().uses_host_memory();
  if (!allows_windows() || (on_cpu && thread_count() == 1 && !settings().short_windows))
    return recording.windows.stop();
  recording.windows.begin_next();
  if (on_cpu) {
    queue_window_on_cpu();
    recording_lock.unlock();
    batch_queue::hand_over();
  } else {
    recording_lock.unlock();
    const ExecutingLock lock;
    recording_lock.lock();
    const Batch::Deferral deferral = recording.phase == Phase::WithoutGrad ? usual_deferral() : Batch::Deferral::All;
    if (batch_queue::is_empty() && !recording.nodes.empty() && !recording.windows.has_stopped())
      queue_window(take_nodes(batch_queue::carried(), deferral, nullptr), false);
    recording_lock.unlock();
    batch_queue::run_windows();
  }
  recording_lock.lock();
}

void end_window() {
  if (const std::lock_guard lock(recording_mutex()); recording.nodes.empty() || !cut_before_tape()) return;
  batch_queue::hand_over();
}

std::optional<size_t> queue_tape(TapeWindow& window, const std::vector<Tape::Binding>& given) {
  const auto is_shared = [](const Tape::Binding& binding) { return binding.block->shares > 0; };
  if (observers::call_site || observers::interval || observers::result_keepers > 0) return {};
  const std::lock_guard lock(recording_mutex());
  if (std::ranges::any_of(given, is_shared) || !cut_before_tape()) return {};
  const uint64_t before = recording.sequence;
  std::unique_ptr<QueuedBatch> batch = window.bind(given, before + 1);
  join_flush(*batch);
  for (size_t b = 0; b < given.size(); ++b) {
    const TapeWindow::Use& use = window.uses()[b];
    if (use.slot < 0) continue;
    Block& block = *given[b].block;
    if (use.last_write > 0) note_write(block, before + use.first_write, before + use.last_write);
    note_use(block, before + use.first_use);
    block.last_use = before + use.last_use;
    batch->batch.slots[use.slot].first_write = block.first_write;
  }
  recording.sequence += batch->batch.nodes.size();
  recording.stats.ops_recorded += batch->batch.nodes.size();
  recording.may_fail |= window.may_fail();
  queue_window(std::move(batch), has_background());
  return pending_count();
}

}  // namespace singa::buffer
