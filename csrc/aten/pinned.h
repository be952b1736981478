// Pinned host memory. A GPU's is page-locked. The CPU engine's is ordinary memory that is_pinned recognises.
#pragma once

#include "aten/torch_headers.h"

namespace singa::aten {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
void register_pinned_allocator();

}  // namespace singa::aten
