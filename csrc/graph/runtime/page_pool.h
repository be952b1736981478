#pragma once

#include <vector>

#include "graph/runtime/free_ranges.h"

namespace singa {

// A best-fit allocator over large mappings, which keeps freed pages so that the next step does
// not fault them in again. Free neighbours merge. It is not thread-safe.
class PagePool {
 public:
  // Null when the system has no more address space.
  char* allocate(int64_t bytes);
  void release(char* data, int64_t bytes);
  // Returns wholly free pages to the system, until that is this many bytes. The last go first, as they are taken last.
  void trim(int64_t bytes = INT64_MAX);
  int64_t resident_bytes() const { return resident_pages_ * kPage; }

 private:
  static constexpr int64_t kPage = 2 << 20;  // a transparent huge page

  bool grow(int64_t bytes);
  // Sets the residency of the pages in [first, last) of the segment that holds `first`.
  void mark(char* first, char* last, bool resident);

  std::map<char*, std::vector<bool>> segments_;  // which pages of each are resident
  FreeRanges free_;
  int64_t resident_pages_ = 0;
};

}  // namespace singa
