// The CPU engine is one device, which can go by several indices, for programs that give each rank its own.
#pragma once

namespace singa::aten {

// Both are set before the first tensor is made. The count is zero with the GPU engine.
inline int cpu_device_count = 0;
inline bool accepts_any_index = false;

}  // namespace singa::aten
