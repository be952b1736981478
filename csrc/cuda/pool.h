// The GPU's memory. All work is in one order, so a range may be handed out again as soon as its last use is launched.
//
// The pool is one range of addresses, whose pages get memory when they are first used. Free neighbours therefore
// always merge, and the pool reserves little more than the peak.
#pragma once

#include <cstdint>

namespace singa::cuda::pool {

// Null if the GPU has no room.
char* allocate(int64_t bytes);
void release(char* data);
// Gives the wholly free pages back to the driver.
void trim();
int64_t reserved();

}  // namespace singa::cuda::pool
