#include "cpu/parallel.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

namespace singa::cpu {

Workspace::Workspace(int64_t bytes_per_part, int parts, Bank bank) : stride_(round_up(bytes_per_part, 4096)) {
  // On a huge page, a block that is sized for the cache also maps evenly onto its sets.
  constexpr int64_t kHugePage = 2 << 20;
  static std::pair<char*, int64_t> banks[kSecond + 1];
  auto& [memory, capacity] = banks[bank];
  if (const int64_t bytes = round_up(stride_ * parts, kHugePage); bytes > capacity) {
    char* larger = static_cast<char*>(std::aligned_alloc(kHugePage, bytes));
    if (!larger) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(larger, bytes, MADV_HUGEPAGE);
#endif
    std::free(memory);
    memory = larger;
    capacity = bytes;
  }
  data_ = memory;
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
