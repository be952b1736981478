#pragma once

#include <functional>
#include <string>

#include "graph/support/error.h"

namespace singa {

// What the calling thread is recording.
enum class Phase : uint8_t { WithoutGrad, Forward, Backward };

// What the buffer needs from the framework around it.
struct Host {
  int (*threads)();
  void (*raise)(const Error& error);                    // throws the framework's own exception
  void (*wait)(const std::function<void()>& blocking);  // runs it without the interpreter's lock
  void (*handle_signals)();                             // may throw, and may use the device
  Phase (*phase)();
  bool (*is_profiling)();
  void (*profile)(const std::string& name, const std::function<void()>& run);
};

// Set by buffer::connect.
inline constinit Host framework{};

}  // namespace singa
