// What tools may ask the buffer to call. Each is called with no lock held, and may throw. Null means that nobody asks.
#pragma once

#include <atomic>

namespace singa::observers {

// After a flush that a read or a wait has forced.
inline constinit std::atomic<void (*)(const char* reason)> after_flush{nullptr};

}  // namespace singa::observers
