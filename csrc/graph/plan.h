// A graph made ready to run: kernels in order, and when each place gets and gives up its memory.
#pragma once

#include "graph/engine.h"
#include "graph/settings.h"

namespace singa {

struct Plan {
  struct Access {
    int place;
    int64_t offset;        // in bytes
    bool partial = false;  // an output that leaves some of the place as it was
    int reuses = -1;       // a place that dies at this step, whose memory this output takes over
  };

  struct Step {
    Kernel kernel;  // empty for a fallback, which runs its node's call
    std::vector<Access> inputs;
    std::vector<Access> outputs;
    std::vector<int> frees;  // places last used here
    int node;
  };

  std::vector<Place> places;
  std::vector<Step> steps;
};

Plan make_plan(const Batch& batch, const Settings& settings, Engine engine);

}  // namespace singa
