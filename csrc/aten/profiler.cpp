// The profiler asks a device for a mark where each op or range begins and ends, and later for the time between two of
// them. A thread's marks cut its recording into intervals. A node notes its interval, which is charged when it runs.
#include "aten/profiler.h"

#include <torch/csrc/profiler/stubs/base.h>

#include "aten/storage.h"
#include "graph/runtime/observers.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

using torch::profiler::impl::ProfilerVoidEventStub;

// It lives as long as any mark in it does.
struct Ledger {
  struct Interval {
    std::thread::id thread;
    double seconds = 0;
  };

  uint32_t first;  // the number of its first interval
  std::vector<Interval> intervals{};
};

// Where an interval begins.
struct Mark {
  std::shared_ptr<Ledger> ledger;
  size_t position;
};

std::mutex& ledger_mutex = fork_safe_mutex<Ledger>();
auto& current_ledger = never_destroyed<std::weak_ptr<Ledger>>();
uint32_t last_interval = 0;
thread_local uint32_t own_interval = 0;

void charge(uint32_t interval, double seconds) noexcept {
  const std::lock_guard lock(ledger_mutex);
  const std::shared_ptr<Ledger> ledger = current_ledger.lock();
  if (ledger && interval >= ledger->first) ledger->intervals[interval - ledger->first].seconds += seconds;
}

struct Stubs final : torch::profiler::impl::ProfilerStubs {
  void record(c10::DeviceIndex*, ProfilerVoidEventStub* event, int64_t*) const override {
    const std::lock_guard lock(ledger_mutex);
    std::shared_ptr<Ledger> ledger = current_ledger.lock();
    if (!ledger) {
      current_ledger = ledger = std::make_shared<Ledger>(Ledger{last_interval + 1});
      observers::interval = [] { return own_interval; };
      observers::charge = charge;
    }
    ledger->intervals.push_back({std::this_thread::get_id()});
    own_interval = ++last_interval;
    *event = std::make_shared<Mark>(Mark{ledger, ledger->intervals.size() - 1});
  }

  // In microseconds.
  float elapsed(const ProfilerVoidEventStub* begin, const ProfilerVoidEventStub* end) const override {
    if (!*begin || !*end) return 0;
    const Mark &from = *static_cast<Mark*>(begin->get()), &to = *static_cast<Mark*>(end->get());
    const std::lock_guard lock(ledger_mutex);
    const std::vector<Ledger::Interval>& intervals = from.ledger->intervals;
    double seconds = 0;
    for (size_t i = from.position; i < to.position; ++i) {
      if (intervals[i].thread == intervals[from.position].thread) seconds += intervals[i].seconds;
    }
    return seconds * 1e6;
  }

  bool enabled() const override { return true; }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void onEachDevice(std::function<void(int)> visit) const override { visit(the_device.index()); }
  void synchronize() const override {}
};

}  // namespace

void register_profiler() { torch::profiler::impl::registerPrivateUse1Methods(&never_destroyed<Stubs>()); }

void report_memory(void* address, int64_t bytes) {
  if (!observers::charge.load(std::memory_order_relaxed) || !c10::memoryProfilingEnabled()) return;
  const MemoryStats now = memory_stats();
  c10::reportMemoryUsageToProfiler(address, bytes, now.allocated, now.reserved, the_device);
}

}  // namespace singa::aten
