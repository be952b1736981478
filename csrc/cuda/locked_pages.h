// Page-locked host memory, which the GPU reads by itself. Locking takes far longer than a copy, so freed blocks are
// kept for later.
#pragma once

#include <cstdint>

#include "cuda/event.h"

namespace singa::cuda::locked_pages {

// Null if the system locks no more.
char* allocate(int64_t bytes);
// It never waits. The block is not handed out again while the GPU reads it.
void release(char* data);
// Frees the blocks that have been released.
void trim();

// The event to record after a copy from these bytes, or null if they do not lie in a block.
Event* last_read_of(const void* data, int64_t bytes);

}  // namespace singa::cuda::locked_pages
