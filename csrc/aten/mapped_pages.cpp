#include "aten/mapped_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "graph/support/dims.h"

namespace singa::aten {

void unmap_file_pages(const void* data, int64_t bytes) {
  // The kernel's pagemap has a word for each page. A page that the process has changed is no longer the file's.
  const auto is_files = [](uint64_t word) { return (word >> 63 & word >> 61 & 1) != 0; };
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t first = ceil_div(reinterpret_cast<intptr_t>(data), page);
  std::vector<uint64_t> words(std::max<int64_t>(0, (reinterpret_cast<intptr_t>(data) + bytes) / page - first));
  const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (pagemap < 0) return;
  pread(pagemap, words.data(), words.size() * sizeof(uint64_t), first * sizeof(uint64_t)) < 0 ? words.clear() : void();
  close(pagemap);
  for (auto run = words.begin(); (run = std::find_if(run, words.end(), is_files)) != words.end();) {
    const auto end = std::find_if_not(run, words.end(), is_files);
    madvise(reinterpret_cast<void*>((first + (run - words.begin())) * page), (end - run) * page, MADV_DONTNEED);
    run = end;
  }
}

}  // namespace singa::aten
