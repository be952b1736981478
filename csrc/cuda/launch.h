// What a kernel's host side needs from the runtime. All of it is in order on one stream, and throws Error.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "graph/runtime/memory.h"

namespace singa::cuda {

struct Function {
  void* handle = nullptr;
  int shared_bytes = 0;  // dynamic, for each block

  bool operator==(const Function&) const = default;
};

using Grid = std::array<uint32_t, 3>;

// A SINGA_KERNEL of kernels/, by its name. Look it up once, when a task is prepared.
Function function(const char* name, int shared_bytes = 0);

void launch(Function function, Grid grid, int threads, std::span<const std::byte> parameters);

// For a kernel that takes one struct.
template <class Parameters>
void launch(Function function, int64_t blocks, int threads, const Parameters& parameters) {
  launch(function, Grid{static_cast<uint32_t>(blocks), 1, 1}, threads, std::as_bytes(std::span(&parameters, 1)));
}

// The host's bytes may change as soon as this returns.
void upload(char* to, const void* from, int64_t bytes);
// Waits for all work before it.
void download(void* to, const char* from, int64_t bytes);

int multiprocessors();

}  // namespace singa::cuda
