// Nodes that have run lend their vectors to new ones. A flush frees hundreds at once, which is malloc's slow path.
#pragma once

#include "graph/runtime/node.h"

namespace singa {

Node blank_node(const char* name);
void recycle(std::vector<Node>& nodes) noexcept;

}  // namespace singa
