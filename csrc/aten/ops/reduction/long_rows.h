#pragma once

#include "graph/runtime/engine.h"

namespace singa::aten {

// Whether cross-entropy over so many classes is composed of reductions and Maps. They read the scores a few times, in
// the dtype that they came in, and store no log-probability. A GPU's softmax holds no longer row in its registers.
inline bool streams_rows(int64_t length) {
  constexpr int64_t kLongestHeldRow = 16384;
  return length > kLongestHeldRow && engine().is_bound_by_traffic();
}

}  // namespace singa::aten
