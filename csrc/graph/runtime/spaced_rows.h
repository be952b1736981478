// A key-value cache grows by `cat` at each token. A block that Append makes from one that it made before gets room
// after each row, and the next Append takes that memory over, and writes only the new part. Attention reads the rows
// where they lie. Anything else that uses the block closes the gaps first. All of this needs the executing lock.
#pragma once

#include <cstdint>

namespace singa {

struct Block;

struct Spacing {
  int64_t rows = 0;   // zero unless Append made the block, and only kSpaced ops have used it since
  int64_t pitch = 0;  // in bytes, from one row to the next
};

// Gives `joined`, which has no memory, its memory and its spacing. `dying` is the block that it continues, if that is
// spaced and not needed afterwards. If it throws, both are as they were.
void place_appended(Block& joined, int64_t rows, Block* dying);

void close_gaps(Block& block) noexcept;

}  // namespace singa
