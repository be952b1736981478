#include "graph/runtime/packed_weight.h"

#include <algorithm>

#include "graph/runtime/block.h"
#include "graph/support/dims.h"

namespace singa {
namespace {

// A training step reads a weight once in each of two formats, or twice if it is recomputed.
constexpr int64_t kReadsToPack = 3;
// Packing and unpacking take about as long as this many reads save. A weight that had fewer waits longer next time.
constexpr int64_t kReadsToRepay = 32, kBackoff = 8;
// The zeros may take an eighth of a weight's size, or this much.
constexpr int64_t kFreePaddingBytes = 192 << 10;

int64_t packed_bytes(const WeightFormat& f) {
  return round_up(f.columns, f.panel) * f.taps * f.channels * sizeof(float);
}

// Calls visit(plain position, packed position). A few columns at a time, so that both sides stay in the cache.
void for_each_element(const WeightFormat& f, const auto& visit) {
  const int64_t together = std::min<int64_t>(f.panel, 8);
  for (int64_t first = 0; first < f.columns; first += together) {
    const int64_t count = std::min(together, f.columns - first);
    const int64_t start = first / f.panel * f.taps * f.channels * f.panel + first % f.panel;
    for (int64_t channel = 0; channel < f.channels; ++channel) {
      for (int64_t tap = 0; tap < f.taps; ++tap) {
        const int64_t plain = first * f.column_stride + tap * f.tap_stride + channel * f.channel_stride;
        const int64_t packed = start + (tap * f.channels + channel) * f.panel;
        for (int64_t i = 0; i < count; ++i) visit(plain + i * f.column_stride, packed + i);
      }
    }
  }
}

uint32_t* words_of(const Memory& memory) { return reinterpret_cast<uint32_t*>(memory.data()); }

bool may_pack(const Block& block, const WeightFormat& format) {
  const int64_t padding = packed_bytes(format) - block.bytes;
  return !block.borrowed && block.outside_users == 0 && padding <= std::max(block.bytes / 8, kFreePaddingBytes);
}

// Packing only saves time, so it is left out if there is no memory for it.
bool pack_weight(Block& block, const WeightFormat& format) try {
  Memory memory = Memory::allocate(packed_bytes(format));
  uint32_t *const to = words_of(memory), *const from = words_of(block.memory);
  const int64_t panel_words = format.taps * format.channels * format.panel;
  if (format.columns % format.panel != 0) std::fill_n(to + format.columns / format.panel * panel_words, panel_words, 0);
  for_each_element(format, [=](int64_t plain, int64_t packed) { to[packed] = from[plain]; });
  if (format.accepts && !format.accepts(reinterpret_cast<const float*>(to), format)) {
    block.weight->reads_to_pack *= kBackoff;
    return false;
  }
  block.memory = std::move(memory);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace

bool read_as_weight(Block& block, const WeightFormat& format) {
  if (block.spacing.rows > 0) close_gaps(block);
  if (!block.weight) block.weight.reset(new WeightState{.format = format, .reads_to_pack = kReadsToPack});
  WeightState& state = *block.weight;
  if (state.format != format) {
    unpack_weight(block);
    state.format = format;
  }
  if (++state.reads >= state.reads_to_pack && !state.is_packed && may_pack(block, format)) {
    state.is_packed = pack_weight(block, format);
    state.reads = 0;
  }
  return state.is_packed;
}

void unpack_weight(Block& block) {
  WeightState& state = *block.weight;
  if (state.is_packed && block.memory) {
    const LimitWaiver waiver(true);  // it ends with less memory than it began with
    Memory memory = Memory::allocate(block.bytes);
    uint32_t *const to = words_of(memory), *const from = words_of(block.memory);
    for_each_element(state.format, [=](int64_t plain, int64_t packed) { to[plain] = from[packed]; });
    block.memory = std::move(memory);
    if (state.reads < kReadsToRepay) state.reads_to_pack *= kBackoff;
  }
  state.is_packed = false;
  state.reads = 0;
}

}  // namespace singa
