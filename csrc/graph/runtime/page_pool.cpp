#include "graph/runtime/page_pool.h"

#include <sys/mman.h>

#include <ranges>

#include "graph/support/dims.h"

namespace singa {
namespace {

// Only address space. One segment then serves most programs, and all their free chunks can merge.
constexpr int64_t kSegmentBytes = int64_t{16} << 30;
constexpr int64_t kAlignment = 64;

char* align_up(char* pointer, int64_t alignment) {
  return reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(pointer), alignment));
}

}  // namespace

char* PagePool::allocate(int64_t bytes) {
  bytes = round_up(bytes, kAlignment);
  char* data = free_.take(bytes);
  if (!data && (grow(std::max(bytes, kSegmentBytes)) || grow(bytes))) data = free_.take(bytes);
  if (!data) return nullptr;
  mark(data, data + bytes, true);
  return data;
}

void PagePool::release(char* data, int64_t bytes) { free_.give(data, round_up(bytes, kAlignment)); }

void PagePool::trim(int64_t bytes) {
  const int64_t before = resident_bytes();
  for (const auto& [data, size] : free_.by_address() | std::views::reverse) {
    auto& [base, pages] = *std::prev(segments_.upper_bound(data));
    const int64_t first = ceil_div(data - base, kPage);
    for (int64_t page = (data + size - base) / kPage; page-- > first;) {
      if (before - resident_bytes() >= bytes) return;
      if (!pages[page]) continue;
      madvise(base + page * kPage, kPage, MADV_DONTNEED);
      mark(base + page * kPage, base + (page + 1) * kPage, false);
    }
  }
}

bool PagePool::grow(int64_t bytes) {
  bytes = round_up(bytes, kPage);
  std::vector<bool> resident(bytes / kPage);
  // The spare page allows for alignment, and keeps chunks of different segments from merging.
  void* mapping =
      mmap(nullptr, bytes + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return false;
  char* data = align_up(static_cast<char*>(mapping), kPage);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  segments_.emplace(data, std::move(resident));
  free_.give(data, bytes);
  return true;
}

void PagePool::mark(char* first, char* last, bool resident) {
  auto& [base, pages] = *std::prev(segments_.upper_bound(first));
  for (int64_t page = (first - base) / kPage; page < ceil_div(last - base, kPage); ++page) {
    resident_pages_ += int{resident} - int{pages[page]};
    pages[page] = resident;
  }
}

}  // namespace singa
