// The host's side of the kernels that check indices; see kernels/check.h.
#pragma once

#include "cuda/kernels/check.h"

namespace singa::cuda {

// What a check raises. Without a message, it names the index and the extent.
struct CheckError {
  Error::Kind kind;
  const char* message;
  int64_t extent;
};

// All of these need the executing lock. `launch_with` launches the kernels that make the check.
void launch_check(const Arguments& arguments, CheckError error, const std::function<void(Check)>& launch_with);
Guard guard_of(const Arguments& arguments);
FailedChecks finish_checks();

}  // namespace singa::cuda
