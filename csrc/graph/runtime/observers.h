// What tools may ask of the buffer. A null function means that nobody asks.
#pragma once

#include <atomic>
#include <cstdint>

namespace singa::observers {

// Each of these is called with no lock held, and may throw.
// After a flush that a read or a wait has forced.
inline constinit std::atomic<void (*)(const char* reason)> after_flush{nullptr};
// These give the two parts of a node's origin, as it is recorded.
inline constinit std::atomic<uint32_t (*)()> call_site{nullptr}, interval{nullptr};

// While the profiler is on, this gets each node's share of its kernel's time. It must not throw.
inline constinit std::atomic<void (*)(uint32_t interval, double seconds) noexcept> charge{nullptr};

// While this is positive, a result that nothing reads is computed all the same, so that it can be timed.
inline constinit std::atomic<int> result_keepers{0};

}  // namespace singa::observers
