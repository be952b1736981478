// Encodes floats as 8- or 4-bit integers with error feedback, for the `int8` and `diloco` modes.
//
// Each block of kBlock elements becomes one record: a float32 scale, and then an integer for each element. A short last
// block is padded with zeros. With 4 bits, byte i holds element i in its low half and element i + kBlock / 2 in its
// high half. A block with a non-finite element gets the scale NaN, and so decodes as NaN.
// torch_singa_distributed/_quantize.py does the same with torch's ops, and gives the same bits.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__x86_64__)
#define SINGA_VECTORIZED_EXPORT extern "C" __attribute__((visibility("default"), target_clones("avx2", "default")))
#else
#define SINGA_VECTORIZED_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace {

constexpr int64_t kBlock = 256, kHalf = kBlock / 2;
// Adding and subtracting this rounds a small float to the nearest even integer, in any instruction set.
constexpr float kRounder = 0x1.8p23f;
// The scale and its inverse must both be finite.
constexpr float kLeastScale = std::numeric_limits<float>::min();

int64_t record_bytes(int bits) { return sizeof(float) + kBlock * bits / 8; }

}  // namespace

// Encodes `residual + values * factor`, and leaves in the residual what rounding lost.
SINGA_VECTORIZED_EXPORT void singa_quantize(const float* __restrict values, float* __restrict residual, int64_t count,
                                            float factor, int bits, uint8_t* __restrict records) {
  const float top = bits == 8 ? 127 : 7;
  for (int64_t begin = 0; begin < count; begin += kBlock, records += record_bytes(bits)) {
    const int64_t length = std::min(kBlock, count - begin);
    float* const totals = residual + begin;
    int32_t largest = 0;  // magnitudes are compared by their bits, which puts NaN above all numbers
    for (int64_t i = 0; i < length; ++i) {
      totals[i] += values[begin + i] * factor;
      largest = std::max(largest, std::bit_cast<int32_t>(totals[i]) & INT32_MAX);
    }
    float scale = std::max(std::bit_cast<float>(largest) / top, kLeastScale);
    int8_t levels[kBlock] = {};
    if (std::isfinite(scale)) {
      const float inverse = 1 / scale;
      for (int64_t i = 0; i < length; ++i) {
        const float level = totals[i] * inverse + kRounder - kRounder;
        levels[i] = static_cast<int8_t>(static_cast<int32_t>(level));
        totals[i] -= level * scale;
      }
    } else {
      scale = std::numeric_limits<float>::quiet_NaN();
      std::fill_n(totals, length, 0.f);
    }
    std::memcpy(records, &scale, sizeof scale);
    uint8_t* const packed = records + sizeof scale;
    if (bits == 8) {
      std::memcpy(packed, levels, kBlock);
    } else {
      for (int64_t i = 0; i < kHalf; ++i) packed[i] = (levels[i] & 15) | levels[i + kHalf] << 4;
    }
  }
}

// Sets `values` to the decoded records times `factor`, or with `adds`, adds that to them.
SINGA_VECTORIZED_EXPORT void singa_dequantize(const uint8_t* __restrict records, int64_t count, float factor, int bits,
                                              bool adds, float* __restrict values) {
  for (int64_t begin = 0; begin < count; begin += kBlock, records += record_bytes(bits)) {
    const int64_t length = std::min(kBlock, count - begin);
    float scale;
    std::memcpy(&scale, records, sizeof scale);
    scale *= factor;
    const int8_t* levels = reinterpret_cast<const int8_t*>(records + sizeof scale);
    int8_t unpacked[kBlock];
    if (bits == 4) {
      for (int64_t i = 0; i < kHalf; ++i) {
        unpacked[i] = static_cast<int8_t>(levels[i] << 4) >> 4;
        unpacked[i + kHalf] = levels[i] >> 4;
      }
      levels = unpacked;
    }
    if (adds) {
      for (int64_t i = 0; i < length; ++i) values[begin + i] += levels[i] * scale;
    } else {
      for (int64_t i = 0; i < length; ++i) values[begin + i] = levels[i] * scale;
    }
  }
}
