#pragma once

#include <cstdint>

namespace singa::aten {

// Takes the pages of a mapped file that lie wholly within the range out of the process's resident memory. Their
// contents stay in the system's cache, and come back if they are touched. Any other page is left as it is.
void unmap_file_pages(const void* data, int64_t bytes);

}  // namespace singa::aten
