#include "aten/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "graph/runtime/engine.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

struct PinnedRange {
  size_t bytes;
  bool is_engines;
};

using Ranges = std::map<const char*, PinnedRange>;
Ranges& ranges = never_destroyed<Ranges>();
std::mutex& mutex = fork_safe_mutex<Ranges>();

void release(void* data) {
  std::unique_lock lock(mutex);
  const Ranges::node_type range = ranges.extract(static_cast<char*>(data));
  lock.unlock();
  range&& range.mapped().is_engines ? engine().release_pinned(static_cast<char*>(data)) : c10::free_cpu(data);
}

// Ordinary memory serves too, only more slowly, as in a forked child, which cannot use the GPU.
char* engines_pinned_memory(size_t bytes) try {
  return bytes > 0 && bytes <= static_cast<size_t>(engine().capacity()) ? engine().allocate_pinned(bytes) : nullptr;
} catch (const Error&) {
  return nullptr;
}

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    char* const locked = engine().uses_host_memory() ? nullptr : engines_pinned_memory(bytes);
    void* const data = locked ? locked : c10::alloc_cpu(bytes);
    std::lock_guard lock(mutex);
    if (data) ranges.emplace(static_cast<char*>(data), PinnedRange{bytes, locked != nullptr});
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  // The engine knows by itself which of its blocks a copy is reading.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

PinnedAllocator& instance = never_destroyed<PinnedAllocator>();

}  // namespace

c10::Allocator* pinned_allocator() { return &instance; }

bool is_pinned(const void* data) {
  const char* byte = static_cast<const char*>(data);
  std::lock_guard lock(mutex);
  const auto after = ranges.upper_bound(byte);
  return after != ranges.begin() && byte < std::prev(after)->first + std::prev(after)->second.bytes;
}

void register_pinned_allocator() { at::setHostAllocator(c10::DeviceType::PrivateUse1, &instance); }

}  // namespace singa::aten
