// Moving data between the host and the device.
#pragma once

#include "aten/tensors.h"

namespace singa::aten {

// Captures the host's data now, and broadcasts and converts it as copy_ does. With `non_blocking`, a GPU
// may read pinned memory later.
void upload(const Tensor& destination, const Tensor& host, bool non_blocking = false);

// Takes over a tensor's memory if the engine can use it and nothing else shares it, and else returns no memory. The
// tensor stays valid.
// Throws Error if that would pass the memory limit.
Memory take_memory(const Tensor& host);

// A copy on the CPU of a contiguous tensor; see buffer::read_from_window.
Tensor read_from_window(const Tensor& tensor);

// A fallback kernel's new result as a singa tensor, without a copy where its memory can be taken.
Tensor to_device(const Tensor& host);

}  // namespace singa::aten
