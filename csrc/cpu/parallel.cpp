#include "cpu/parallel.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

#include "graph/runtime/caches.h"
#include "graph/runtime/rehearsal.h"

namespace singa::cpu {
namespace {

constexpr int64_t kPage = 4096, kHugePage = 2 << 20;

// It grows to the largest workspace asked for, which follows the cache's size and the threads, and not the tensors.
struct Reserved {
  char* memory = nullptr;
  int64_t capacity = 0;
  CachedBytes counted;
};

// For the kernels that run side by side, by their part. The first is also that of a kernel which runs alone.
Reserved banks[team::kMostSideBySide][Workspace::kSecond + 1];

const OnEmptyCache frees_banks(Cache::Workspaces, [] {
  for (auto& some : banks) {
    for (Reserved& bank : some) std::free(std::exchange(bank, {}).memory);
  }
});

}  // namespace

void share_jobs(int64_t count, int parts, FunctionRef<void(int64_t, int)> body) {
  struct alignas(64) Queue {
    std::atomic<int64_t> taken{0};
  };
  parts = static_cast<int>(std::clamp<int64_t>(count, 1, parts));
  if (parts == 1) {
    for (int64_t job = 0; job < count; ++job) body(job, 0);
    return;
  }
  if (count == parts) return team::run_parts(parts, [&](int part) { body(part, part); });
  if (rehearsal::threads.load(std::memory_order_relaxed) > 0) return rehearsal::run(count, parts, body);
  std::vector<Queue> queues(parts);
  team::run_parts(parts, [&](int part) {
    for (int i = 0; i < parts; ++i) {
      const int owner = (part + i) % parts;
      const int64_t begin = split_point(count, parts, owner);
      const int64_t size = split_point(count, parts, owner + 1) - begin;
      std::atomic<int64_t>& taken = queues[owner].taken;
      // A read first, so that many threads which find a queue empty do not fight for its cache line.
      for (int64_t job; taken.load(std::memory_order_relaxed) < size &&
                        (job = taken.fetch_add(1, std::memory_order_relaxed)) < size;)
        body(begin + job, part);
    }
  });
}

Workspace::Workspace(int64_t bytes_per_part, int parts, Bank bank) : stride_(round_up(bytes_per_part, kPage)) {
  const int part = team::current_part();
  Reserved& reserved = banks[part][bank];
  if (stride_ * parts > reserved.capacity) {
    // On a huge page, a block that is sized for the cache also maps evenly onto its sets. Small kernels need none.
    const int64_t page = part == 0 ? kHugePage : kPage;
    const int64_t bytes = round_up(stride_ * parts, page);
    char* larger = static_cast<char*>(std::aligned_alloc(page, bytes));
    if (!larger) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (page == kHugePage) madvise(larger, bytes, MADV_HUGEPAGE);
#endif
    std::free(reserved.memory);
    reserved = {larger, bytes, {Cache::Workspaces, bytes}};
  }
  data_ = reserved.memory;
}

int64_t cache_budget_bytes() {
  constexpr int64_t kLeast = 128 << 10, kMost = 1 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, kLeast, kMost);
  return bytes;
#else
  return std::min(2 * kLeast, kMost);
#endif
}

}  // namespace singa::cpu
