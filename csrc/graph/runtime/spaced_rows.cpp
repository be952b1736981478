#include "graph/runtime/spaced_rows.h"

#include <cstring>

#include "graph/runtime/block.h"
#include "graph/support/dims.h"

namespace singa {
namespace {

// The room is this share of a row, so a row is copied about this many times over as it grows.
constexpr int64_t kRoomShare = 8;
// A short row has room for this many more appends.
constexpr int64_t kLeastAppends = 8;

}  // namespace

void place_appended(Block& joined, int64_t rows, Block* dying) {
  const int64_t length = joined.bytes / rows;
  int64_t pitch = length;
  if (dying && dying->spacing.pitch >= length) {
    pitch = dying->spacing.pitch;
    joined.memory = std::move(dying->memory);
  } else {
    if (dying) {
      const int64_t added = length - dying->bytes / rows;
      pitch = round_up(length + std::max(length / kRoomShare, kLeastAppends * added), kCacheLine);
    }
    joined.memory = Memory::allocate(rows * pitch);
  }
  joined.spacing = {rows, pitch};
}

void close_gaps(Block& block) noexcept {
  const auto [rows, pitch] = std::exchange(block.spacing, {});
  const int64_t length = block.bytes / rows;
  char* const data = block.memory.data();
  for (int64_t row = 1; data && pitch > length && row < rows; ++row)
    std::memmove(data + row * length, data + row * pitch, length);
}

}  // namespace singa
