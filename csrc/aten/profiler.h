// Tells torch.profiler the device's time and memory for each op.
#pragma once

#include <cstdint>

namespace singa::aten {

void register_profiler();
// For a tensor's storage, with negative bytes when it is freed. With no bytes, it gives only the totals.
void report_memory(void* address, int64_t bytes);

}  // namespace singa::aten
