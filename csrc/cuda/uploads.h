// Copies from the host to the GPU.
//
// A small one goes in order with the kernels. A large one travels on a stream of its own, beside them, into a buffer
// that no kernel uses. It is copied on from there in order, because earlier kernels may still use its destination.
#pragma once

#include <cstdint>

namespace singa::cuda {

// As `upload`, but bytes in locked pages are read after this returns.
void start_upload(char* to, const void* from, int64_t bytes);

// The device memory that uploads keep, and a way to give it back.
int64_t upload_buffer_bytes();
void free_upload_buffers();

}  // namespace singa::cuda
