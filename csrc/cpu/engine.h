#pragma once

#include <string>

#include "graph/engine.h"

namespace singa::cpu {

struct InstructionSet {
  const char* name;
  Engine engine;
};

// The sets that this build has and this processor can run, the narrowest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace singa::cpu
