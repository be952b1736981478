// Runs a CUDA kernel that was compiled for the host.
#pragma once

#include <cstdint>

namespace singa::cuda::emulator {

using HostKernel = void (*)(const void* parameters);

void run_grid(HostKernel kernel, uint32_t blocks, uint32_t threads, uint32_t shared_bytes, const void* parameters);

}  // namespace singa::cuda::emulator
