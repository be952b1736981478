#include "graph/buffer.h"

#include <optional>

#include "graph/executor.h"
#include "graph/fork.h"
#include "graph/plan_cache.h"

namespace singa::buffer {
namespace {

// The buffer flushes at the end of an optimizer step past the soft bounds, and anywhere past the
// hard ones. A node takes about 1 KiB. Held bytes are memory that only buffered nodes keep alive,
// such as uploaded batches that eager would have freed.
constexpr size_t kSoftNodes = 512;
constexpr size_t kHardNodes = 16384;
constexpr int64_t kSoftHeldBytes = 16 << 20;
constexpr int64_t kHardHeldBytes = 128 << 20;
// A cut in the middle of backward costs the most, so the hard bounds are wider there.
constexpr int kBackwardAllowance = 2;

struct Recording {
  std::vector<Node> nodes;
  uint64_t sequence = 0;  // of the latest node
  Stats stats;
};

// Never destroyed: pending nodes hold the framework's objects, which may be gone at exit.
Recording& recording = *new Recording;
PlanCache& plans = *new PlanCache;
Host host;
std::atomic<Settings> current_settings;
std::atomic<uint64_t> executed{0};  // the latest node that has run
std::atomic<int64_t> held_bytes{0};
std::atomic<int64_t> failures{0};
bool forked = false;

std::mutex& recording_mutex() { return fork_safe_mutex<Recording>(); }
std::mutex& executing_mutex() { return fork_safe_mutex<PlanCache>(); }

std::unique_lock<std::mutex> lock_executing() {
  std::unique_lock lock(executing_mutex(), std::try_to_lock);
  if (!lock) host.wait([&] { lock.lock(); });
  return lock;
}

// Needs the executing lock.
std::shared_ptr<const Failure> run_pending(const char* reason) {
  std::optional<Batch> batch;
  {
    std::lock_guard lock(recording_mutex());
    if (recording.nodes.empty()) return nullptr;
    const size_t count = recording.nodes.size();
    batch.emplace(std::exchange(recording.nodes, {}), recording.sequence - count + 1);
    recording.nodes.reserve(count);
    held_bytes = 0;
  }
  const auto [plan, hit] = plans.find(*batch, settings(), host.engine);
  // The threads of an OpenMP team do not survive a fork, and waiting for them would hang.
  const Outcome outcome = execute(plan, *batch, forked ? 1 : host.threads());
  executed = batch->first_sequence + batch->nodes.size() - 1;
  batch.reset();
  bound_memory_pool();
  if (outcome.failure) ++failures;

  std::lock_guard lock(recording_mutex());
  recording.stats.kernels_launched += outcome.kernels_launched;
  ++(hit ? recording.stats.plan_hits : recording.stats.plan_misses);
  ++recording.stats.flushes[reason];
  return outcome.failure;
}

char* allocated(Block& block) {
  try {
    if (!block.memory) block.memory = Memory::allocate(block.bytes);
  } catch (const Error& error) {
    host.raise(error);
  }
  block.written = true;
  return block.memory.data();
}

}  // namespace

void connect(const Host& connected) {
  host = connected;
  recording_mutex();
  executing_mutex();
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

void record(Node node) {
  size_t count;
  {
    std::lock_guard lock(recording_mutex());
    const uint64_t sequence = ++recording.sequence;
    for (const Operand& input : node.inputs) input.block->last_use = sequence;
    for (const Operand& output : node.outputs) {
      Block& block = *output.block;
      if (block.last_write == 0 && !block.written) block.first_write = sequence;
      block.last_use = block.last_write = sequence;
    }
    recording.nodes.push_back(std::move(node));
    ++recording.stats.ops_recorded;
    count = recording.nodes.size();
  }
  if (settings().schedule == Schedule::Eager) return flush("eager");
  if (count < kHardNodes && held_bytes < kHardHeldBytes) return;
  const int allowance = host.in_backward() ? kBackwardAllowance : 1;
  if (count >= kHardNodes * allowance) return flush("op_limit");
  if (held_bytes >= kHardHeldBytes * allowance) return flush("byte_limit");
}

void flush(const char* reason) {
  const auto lock = lock_executing();
  if (const auto failure = run_pending(reason)) host.raise(failure->error);
}

void end_of_step() {
  std::unique_lock lock(recording_mutex());
  if (recording.nodes.size() < kSoftNodes && held_bytes < kSoftHeldBytes) return;
  lock.unlock();
  flush("optimizer_step");
}

char* read(Block& block, const char* reason) {
  const auto lock = lock_executing();
  std::unique_lock recording_lock(recording_mutex());
  const bool pending = block.last_write > executed;
  recording_lock.unlock();
  if (const auto failure = pending ? run_pending(reason) : nullptr) host.raise(failure->error);
  if (block.failure) host.raise(block.failure->error);
  return allocated(block);
}

char* claim_unused(Block& block) {
  std::lock_guard lock(recording_mutex());
  return block.last_use == 0 ? allocated(block) : nullptr;
}

void release(BlockRef block) {
  if (block.use_count() > 1 && block->written) held_bytes += block->bytes;
  block->live = false;
}

bool has_failed(Block& block) {
  const auto lock = lock_executing();
  return block.failure != nullptr;
}

int64_t failure_count() { return failures; }

Settings settings() { return current_settings.load(std::memory_order_relaxed); }
void configure(const Settings& settings) { current_settings = settings; }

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
