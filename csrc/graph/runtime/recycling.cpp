#include "graph/runtime/recycling.h"

#include "graph/support/fork.h"
#include "graph/support/spin_lock.h"

namespace singa {
namespace {

// A longer step spends its time elsewhere.
constexpr size_t kMostRecycledNodes = 512;

thread_local std::vector<Node> spare_nodes;

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMostSpareBlocks = 0;  // so that it sees the use of a freed one
#else
constexpr size_t kMostSpareBlocks = 1024;
#endif

SpinLock& spare_blocks_mutex = fork_safe_mutex<Block, SpinLock>();

// `T` is a block with its reference counts.
template <class T>
struct BlockAllocator {
  using value_type = T;

  BlockAllocator() = default;
  template <class Other>
  BlockAllocator(const BlockAllocator<Other>&) {}

  T* allocate(size_t) {
    if (const std::lock_guard lock(spare_blocks_mutex); count > 0) return spare_blocks[--count];
    return std::allocator<T>().allocate(1);
  }

  void deallocate(T* block, size_t) {
    if (const std::lock_guard lock(spare_blocks_mutex); count != kMostSpareBlocks)
      return void(spare_blocks[count++] = block);
    std::allocator<T>().deallocate(block, 1);
  }

  static inline T* spare_blocks[kMostSpareBlocks + 1];
  static inline size_t count = 0;
};

}  // namespace

BlockRef make_block(int64_t bytes) { return std::allocate_shared<Block>(BlockAllocator<Block>(), bytes); }

Node blank_node(const char* name) {
  std::vector<Node>& mine = spare_nodes;
  Node node = mine.empty() ? Node() : std::move(mine.back());
  if (!mine.empty()) mine.pop_back();
  node.name = name;
  return node;
}

void recycle(std::vector<Node>& nodes) noexcept {
  std::vector<Node>& mine = spare_nodes;
  try {
    mine.reserve(kMostRecycledNodes);
  } catch (const std::bad_alloc&) {
    return nodes.clear();
  }
  // Backwards, so that the next step's nodes get the vectors that their like had in this one.
  for (size_t i = std::min(nodes.size(), kMostRecycledNodes - mine.size()); i-- > 0;) {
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
