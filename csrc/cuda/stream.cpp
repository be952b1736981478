#include "cuda/stream.h"

#include <optional>

#include "cuda/context.h"
#include "cuda/event.h"
#include "cuda/graph_replay.h"
#include "graph/support/error.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {
namespace {

// The GPU is idle until the first run starts, so a run is no longer than this.
constexpr size_t kLongestRun = 128;

struct Held {
  std::vector<Launch> launches;
  std::vector<std::shared_ptr<void>> owners;
  bool is_marked = false;
};

Held& held = never_destroyed<Held>();
PendingMaps& waiting = never_destroyed<PendingMaps>();
std::mutex& held_mutex = fork_safe_mutex<Held>();  // guards both, and is never held while waiting
// These are guarded by the context's lock.
std::optional<Error>& broken = never_destroyed<std::optional<Error>>();
Event& last_mark = never_destroyed<Event>();

template <class Change>
void change_held(const Change& change) {
  std::unique_lock lock(held_mutex);
  change();
  const bool full = held.launches.size() >= kLongestRun;
  lock.unlock();
  if (full) submit();
}

}  // namespace

void launch(Function function, Grid grid, int threads, std::span<const std::byte> parameters) {
  change_held([&] { held.launches.push_back({function, grid, threads, {parameters.begin(), parameters.end()}}); });
}

void launch_when_needed(SmallMap map) {
  change_held([&] { waiting.add(std::move(map), held.launches); });
}

void launch_conflicting(const Footprint& footprint) {
  const std::lock_guard lock(held_mutex);
  waiting.launch_conflicting(footprint, held.launches);
}

// The kernels of a run that did not start are lost, and their results cannot be told from others, so from then on
// everything raises.
void in_order(const std::function<void()>& body) {
  Held taken;
  with_context([&] {
    if (broken) throw *broken;
    std::unique_lock lock(held_mutex);
    waiting.launch_all(held.launches);
    std::swap(taken, held);
    lock.unlock();
    try {
      start(taken.launches);
      if (taken.is_marked) last_mark.record(kStream);
    } catch (const Error& error) {
      throw broken.emplace(error.kind, std::string(error.what()) + ". The GPU's tensors are lost for this process.");
    }
    body();
  });
}

void submit() {
  in_order([] {});
}

void keep_until_submitted(std::shared_ptr<void> owner) {
  const std::lock_guard lock(held_mutex);
  held.owners.push_back(std::move(owner));
}

void wait() {
  in_order([] { SINGA_CU(cuStreamSynchronize, kStream); });
}

void mark() {
  const std::lock_guard lock(held_mutex);
  held.is_marked = true;
}

void wait_for_mark() {
  in_order([] { last_mark.wait(); });
}

int64_t launches_made() {
  const std::lock_guard lock(held_mutex);
  return launches_started() + std::ssize(held.launches);
}

void download(void* to, const char* from, int64_t bytes) {
  in_order([&] { SINGA_CU(cuMemcpyDtoH, to, device_pointer(from), bytes); });
}

}  // namespace singa::cuda
