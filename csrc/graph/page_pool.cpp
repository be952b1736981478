#include "graph/page_pool.h"

#include <sys/mman.h>

#include "graph/dims.h"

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
  auto fit = free_by_size_.lower_bound({bytes, nullptr});
  if (fit == free_by_size_.end()) {
    if (!grow(std::max(bytes, kSegmentBytes)) && !grow(bytes)) return nullptr;
    fit = free_by_size_.lower_bound({bytes, nullptr});
  }
  const auto [size, data] = *fit;
  remove_free(data, size);
  if (size > bytes) add_free(data + bytes, size - bytes);
  mark(data, data + bytes, true);
  return data;
}

void PagePool::release(char* data, int64_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (auto next = free_by_address_.find(data + bytes); next != free_by_address_.end()) {
    bytes += next->second;
    remove_free(next->first, next->second);
  }
  if (auto after = free_by_address_.lower_bound(data); after != free_by_address_.begin()) {
    const auto [before, size] = *std::prev(after);
    if (before + size == data) {
      remove_free(before, size);
      data = before;
      bytes += size;
    }
  }
  add_free(data, bytes);
}

void PagePool::trim() {
  for (const auto& [data, bytes] : free_by_address_) {
    char* first = align_up(data, kPage);
    char* last = align_up(data + bytes + 1, kPage) - kPage;
    if (first >= last) continue;
    madvise(first, last - first, MADV_DONTNEED);
    mark(first, last, false);
  }
}

bool PagePool::grow(int64_t bytes) {
  bytes = round_up(bytes, kPage);
  // The spare page allows for alignment, and keeps chunks of different segments from merging.
  void* mapping =
      mmap(nullptr, bytes + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return false;
  char* data = align_up(static_cast<char*>(mapping), kPage);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  segments_.emplace(data, std::vector<bool>(bytes / kPage));
  add_free(data, bytes);
  return true;
}

void PagePool::add_free(char* data, int64_t bytes) {
  free_by_address_.emplace(data, bytes);
  free_by_size_.emplace(bytes, data);
}

void PagePool::remove_free(char* data, int64_t bytes) {
  free_by_address_.erase(data);
  free_by_size_.erase({bytes, data});
}

void PagePool::mark(char* first, char* last, bool resident) {
  auto& [base, pages] = *std::prev(segments_.upper_bound(first));
  for (int64_t page = (first - base) / kPage; page < ceil_div(last - base, kPage); ++page) {
    resident_pages_ += int{resident} - int{pages[page]};
    pages[page] = resident;
  }
}

}  // namespace singa
