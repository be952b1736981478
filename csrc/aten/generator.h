#pragma once

#include "aten/torch_headers.h"

namespace singa::aten {

at::Generator make_generator();
const at::Generator& default_generator();

struct PhiloxRange {
  uint64_t seed;
  uint64_t counter;  // the first
};

// Takes the next `counters` blocks of the stream now, so that draws follow the program's order
// whenever they run.
PhiloxRange reserve_random(const std::optional<at::Generator>& generator, uint64_t counters);

}  // namespace singa::aten
