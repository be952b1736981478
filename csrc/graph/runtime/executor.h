#pragma once

#include <chrono>
#include <optional>

#include "graph/plan/plan.h"

namespace singa {

// What the batches of one flush have come to so far.
struct Outcome {
  int64_t kernels_launched = 0;
  Failures failures;
  Failures own_failures;  // of the flush's own steps, without those that its blocks came with
  FailureRef lost_collective;
  StaleBlocks stale;
  std::vector<Node> deferred;  // for the start of the next batch
  bool is_at_last_batch = false;
};

// Is given each step's number and the work of running it, which it must call once. May be empty.
using Watcher = std::function<void(size_t step, const std::function<void()>& run)>;

// Which steps a thread may run, and for how long.
class Turn {
 public:
  enum class Steps : uint8_t { All, Kernels, HostCalls };

  explicit Turn(Steps steps) : steps_(steps) {}

  // It ends this long after its first step has begun.
  void limit_to(std::chrono::milliseconds length) { length_ = length; }
  // It ends when this is not zero.
  void yield_to(const std::atomic<int>& waiting) { waiting_ = &waiting; }

  // Asked before each step, with its estimated time.
  bool allows(bool is_host_call, int64_t nanoseconds);

 private:
  using Clock = std::chrono::steady_clock;

  Steps steps_;
  const std::atomic<int>* waiting_ = nullptr;
  std::optional<std::chrono::milliseconds> length_;
  std::optional<Clock::time_point> end_;
  int64_t unclocked_nanoseconds_ = 0;
};

// Who takes the parts of a batch's parallel loops; see team.h.
enum class Helpers : uint8_t { Pool, OpenMp, OpenMpForEachLoop };

// Runs a plan on a batch's blocks. A step that fails takes only what depends on it along: tensors
// that had a value before the failed op keep it, and newer ones are marked to raise when read.
// A failure also cancels its thread's later updates of parameters, as an exception in eager mode would.
// There is one at a time, under the executing lock.
class Execution {
 public:
  static std::unique_ptr<Execution> of(Plan& plan, const Batch& batch, const Engine& engine, Outcome& outcome);
  virtual ~Execution() = default;

  // False if the turn has ended between two steps. The next call goes on from there, as it does after an exception.
  virtual bool run(Turn& turn, int threads, Helpers helpers, const Watcher& watcher) = 0;
  virtual bool is_at_host_call() const = 0;
};

}  // namespace singa
