#include "graph/runtime/node_recycling.h"

namespace singa {
namespace {

// A longer step spends its time elsewhere.
constexpr size_t kMostSpares = 512;

thread_local std::vector<Node> spares;

}  // namespace

Node blank_node(const char* name) {
  std::vector<Node>& mine = spares;
  Node node = mine.empty() ? Node() : std::move(mine.back());
  if (!mine.empty()) mine.pop_back();
  node.name = name;
  return node;
}

void recycle(std::vector<Node>& nodes) noexcept {
  std::vector<Node>& mine = spares;
  try {
    mine.reserve(kMostSpares);
  } catch (const std::bad_alloc&) {
    return nodes.clear();
  }
  // Backwards, so that the next step's nodes get the vectors that their like had in this one.
  for (size_t i = std::min(nodes.size(), kMostSpares - mine.size()); i-- > 0;) {
    Node& node = nodes[i];
    node.operation.op = Op::Map;
    node.operation.program.clear();
    node.operation.attributes = {};
    node.inputs.clear();
    node.outputs.clear();
    node.scalars.clear();
    node.call.reset();
    mine.push_back(std::move(node));
  }
  nodes.clear();
}

}  // namespace singa
