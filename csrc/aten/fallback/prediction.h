#pragma once

#include "aten/fallback/frozen_call.h"

namespace singa::aten {

// What a call will return, and how it will leave its arguments.
struct Prediction {
  Skeleton results;             // numbered like `layouts`
  std::vector<Layout> layouts;  // of the call's arguments afterwards, then of the new tensors
};

// Null if the call has to run now: its results depend on data, or it is going to raise.
std::shared_ptr<const Prediction> predict(const FrozenCall& call);

}  // namespace singa::aten
