// The batches that have left the buffer, in order, and who runs them.
//
// A flush is some windows and then a last batch. A background thread runs the windows' kernels. A thread that needs a
// value takes the executing lock from it between two steps, and runs all that is left.
#pragma once

#include "graph/runtime/executor.h"
#include "graph/runtime/host.h"
#include "graph/runtime/tape_window.h"
#include "graph/runtime/trace.h"
#include "graph/support/float_mode.h"

namespace singa {

// The work between two reads. Its errors are raised, and it is counted, when its last batch has run.
struct Flush {
  Outcome outcome;
  bool drains = false;  // it defers nothing
  bool has_windows = false;
  bool missed = false;  // some batch had to be planned
  bool done = false;
};

struct QueuedBatch {
  Batch batch;
  Flush* flush = nullptr;
  bool is_window = false;
  // These are the recording thread's, so that it does not matter which thread runs the batch.
  Settings settings;
  int threads = 1;
  FloatMode float_mode;
  bool is_for_background = false;
  // For a tape's window: who keeps the batch once it has run, and where its views lie in the blocks that it was given.
  std::shared_ptr<TapeWindow> home;
  std::vector<int64_t> shifts;

  // The rest belongs to the queue.
  Plan* plan = nullptr;
  std::unique_ptr<Execution> execution;
  bool passes_failed = false;
  QueuedBatch* next = nullptr;
};

// Its holder may run batches, and use the blocks' memory. It is taken before the recording lock.
class ExecutingLock {
 public:
  ExecutingLock() { lock(); }
  ExecutingLock(const ExecutingLock&) = delete;
  ~ExecutingLock() {
    if (is_held_) unlock();
  }

  // It waits without the interpreter's lock, and meanwhile helps the background thread.
  void lock();
  void unlock();

 private:
  bool is_held_ = false;
};

// Unless they say otherwise, these need the executing lock.
namespace batch_queue {

enum class Signals { Handled, Held };

struct Counts {
  std::atomic<int64_t> kernels_launched{0}, plan_hits{0}, plan_misses{0}, failed_flushes{0};
  std::atomic<uint64_t> executed{0};  // the last node of the latest flush that is done
  // No flush has left work for the next one, or may yet.
  std::atomic<bool> carries_nothing{true};
  // The background thread has come to a host call, which is for one of the program's threads.
  std::atomic<bool> waits_for_host_call{false};
};
// These need no lock.
inline constinit Counts counts;
void connect();
bool is_forked_child();
void before_fork();
void after_fork();
// Later windows wait for their flush.
void stop_background();

// These need the recording lock, and not the other. `flush` is given with its last batch.
std::unique_ptr<QueuedBatch> blank_batch();
void push(std::unique_ptr<QueuedBatch> batch, std::shared_ptr<Flush> flush = {}) noexcept;
// These two must hold neither lock. The first frees the nodes of the windows that have run.
void hand_over() noexcept;
void run_host_calls();

bool is_empty();
// The nodes that the last batch has left for the next one.
std::vector<Node>& carried();
// Runs the windows, if it can. Their errors wait for their flush.
void run_windows() noexcept;
// The same, but it stops after the window that has this node. Returns whether that has run.
bool run_windows_through(uint64_t sequence) noexcept;
// Returns with the lock held and the queue empty. The failure is the first that no other thread waits to raise.
FailureRef finish(ExecutingLock& lock, Signals signals, FlushTrace* trace = nullptr);
// Runs a batch that is no part of any flush, on this thread alone. The queue must be empty. False if a step has failed.
bool run_aside(Batch& batch, const Settings& settings);
void drop_plans();

}  // namespace batch_queue
}  // namespace singa
