// New nodes and blocks reuse the memory of old ones. A flush frees hundreds at once, which is malloc's slow path.
#pragma once

#include "graph/runtime/node.h"

namespace singa {

BlockRef make_block(int64_t bytes);

Node blank_node(const char* name);
void recycle(std::vector<Node>& nodes) noexcept;

}  // namespace singa
