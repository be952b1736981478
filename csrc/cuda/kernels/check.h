// How a kernel reports a wrong index, and how later ones learn of it, with no wait on the host. The executor's side is
// graph/runtime/open_checks.h.
#pragma once

#include <cstdint>

#include "graph/runtime/engine.h"

namespace singa::cuda {

// In device memory.
struct CheckStatus {
  CheckSet failed;
  int64_t has_strays;                    // for max pooling's gradient
  int64_t wrong_index[kMostOpenChecks];  // that each check names
};

struct Check {
  CheckStatus* status;
  int64_t* any_failed;  // in the host's memory, so that the usual answer takes no copy
  int64_t number;
};

// A kernel writes nothing if one of these checks has failed.
struct Guard {
  const CheckSet* failed;
  CheckSet checks;
};

}  // namespace singa::cuda
