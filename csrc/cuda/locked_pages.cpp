#include "cuda/locked_pages.h"

#include <bit>
#include <map>

#include "cuda/context.h"
#include "graph/support/dims.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda::locked_pages {
namespace {

constexpr int64_t kLeastLockedBytes = 4 << 10;
// Sizes are rounded up by less than a quarter, so that batches of similar sizes share their blocks.
constexpr int kSizesPerDoubling = 4;

struct LockedBlock {
  int64_t bytes;
  bool is_free = false;
  Event last_read{};
};

using Blocks = std::map<const char*, LockedBlock>;

// Blocks come and go under the context's lock too, which is taken first.
Blocks& blocks = never_destroyed<Blocks>();
std::mutex& blocks_mutex = fork_safe_mutex<Blocks>();

int64_t rounded_size(int64_t bytes) {
  bytes = std::max(bytes, kLeastLockedBytes);
  return round_up(bytes, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / kSizesPerDoubling);
}

char* reuse_block(int64_t bytes) {
  const std::lock_guard lock(blocks_mutex);
  for (auto& [data, block] : blocks) {
    if (!block.is_free || block.bytes != bytes || !block.last_read.has_passed()) continue;
    block.is_free = false;
    return const_cast<char*>(data);
  }
  return nullptr;
}

char* lock_block(int64_t bytes) {
  void* data;
  const CUresult result = driver.cuMemHostAlloc(&data, bytes, CU_MEMHOSTALLOC_PORTABLE);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "cuMemHostAlloc");
  const std::lock_guard lock(blocks_mutex);
  blocks.emplace(static_cast<char*>(data), LockedBlock{bytes});
  return static_cast<char*>(data);
}

Blocks::node_type take_free_block() {
  const std::lock_guard lock(blocks_mutex);
  const auto found = std::ranges::find_if(blocks, [](const auto& entry) { return entry.second.is_free; });
  return found == blocks.end() ? Blocks::node_type() : blocks.extract(found);
}

}  // namespace

char* allocate(int64_t bytes) {
  bytes = rounded_size(bytes);
  char* data = nullptr;
  with_context([&] {
    if ((data = reuse_block(bytes)) || (data = lock_block(bytes))) return;
    trim();
    data = lock_block(bytes);
  });
  return data;
}

void release(char* data) {
  const std::lock_guard lock(blocks_mutex);
  blocks.at(data).is_free = true;
}

void trim() {
  if (const std::lock_guard lock(blocks_mutex); blocks.empty()) return;
  with_context([] {
    while (const Blocks::node_type block = take_free_block()) {
      block.mapped().last_read.wait();
      SINGA_CU(cuMemFreeHost, const_cast<char*>(block.key()));
    }
  });
}

Event* last_read_of(const void* data, int64_t bytes) {
  const char* const first = static_cast<const char*>(data);
  const std::lock_guard lock(blocks_mutex);
  const auto after = blocks.upper_bound(first);
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return first + bytes <= start + block.bytes ? &block.last_read : nullptr;
}

}  // namespace singa::cuda::locked_pages
