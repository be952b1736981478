// A weight that only products read, and that does not change, is kept as their kernels want it. That form replaces the
// plain one in the block's memory, and anything else that uses the block turns it back first. A kernel gives the same
// bits from either form. All of this needs the executing lock.
#pragma once

#include <cstdint>

namespace singa {

struct Block;

// Floats as [panel of columns][tap][channel][column], with zeros after the last column. A matrix has one tap.
struct WeightFormat {
  int64_t panel = 0;  // how many columns one has; zero for no format
  int64_t columns = 0, taps = 0, channels = 0;
  int64_t column_stride = 0, tap_stride = 0, channel_stride = 0;  // of the plain form
  // If set, only values that pass it are packed, so a kernel need not check them at each call.
  bool (*accepts)(const float* packed, const WeightFormat& format) = nullptr;

  int64_t plain_bytes() const { return columns * taps * channels * sizeof(float); }
  explicit operator bool() const { return panel > 0; }
  bool operator==(const WeightFormat&) const = default;
};

struct WeightState {
  WeightFormat format;  // that the latest reads wanted
  int64_t reads = 0;    // in that format, since any other use
  int64_t reads_to_pack = 0;
  bool is_packed = false;
};

// Notes a read of the whole block, and packs it if that is due. Returns whether its memory now has the format. If not,
// it is plain.
bool read_as_weight(Block& block, const WeightFormat& format);

// Before any other use of a block that has a WeightState. If it throws, the block is as it was.
void unpack_weight(Block& block);

}  // namespace singa
