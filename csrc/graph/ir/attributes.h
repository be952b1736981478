// The options of the primitives that have any. They are part of a plan's key, so a value that changes from step to step
// belongs among a node's scalars instead.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "graph/support/error.h"

// Lists a struct's fields for the plan's key, the printer and the Triton lowering. Leaving one out does not compile.
#define SINGA_FIELDS(Type, ...)                            \
  static constexpr const char* kName = #Type;              \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() const {                                    \
    {                                                      \
      [[maybe_unused]] const auto& [__VA_ARGS__] = *this;  \
    }                                                      \
    return std::tie(__VA_ARGS__);                          \
  }

namespace singa {

struct NoAttributes {};

// For convolution and pooling. Each pair is the height's, and then the width's.
struct Window {
  int64_t kernel[2] = {1, 1};  // zeros mean adaptive pooling
  int64_t stride[2] = {1, 1};
  int64_t padding[2] = {0, 0};
  int64_t dilation[2] = {1, 1};
  int64_t groups = 1;
  bool count_padding = false;  // in an average's divisor
  int64_t divisor = 0;         // zero for the window's area
  bool tf32 = false;           // whether a GPU may round float factors to it
  bool direct = false;         // whether a convolution must not use Winograd's method

  SINGA_FIELDS(Window, kernel, stride, padding, dilation, groups, count_padding, divisor, tf32, direct)
};

struct MatMulOptions {
  bool tf32 = false;

  SINGA_FIELDS(MatMulOptions, tf32)
};

// How a weight of N rows by K lies as codes. Each group of consecutive codes in a row has a scale and a zero.
struct Quantization {
  enum class Codes {
    Bytes,    // [N, K]
    Nibbles,  // [N, K / 2], with the earlier of two codes in the lower half of their byte
    Panels,   // [N / P, K, P / 2], where the lower halves are the first P / 2 rows of a panel
  };
  enum class Zeros {
    None,    // code * scale
    Before,  // (code - zero) * scale
    After,   // (code - 8) * scale + zero
  };

  Codes codes = Codes::Bytes;
  Zeros zeros = Zeros::None;
  bool rounds = false;  // whether each weight is rounded to bfloat16

  SINGA_FIELDS(Quantization, codes, zeros, rounds)
};

struct SoftmaxOptions {
  bool logarithm = false;

  SINGA_FIELDS(SoftmaxOptions, logarithm)
};

// For indices into a dimension of `extent` elements that lie `stride` apart.
struct Indexing {
  int64_t extent = 0;
  int64_t stride = 0;
  bool wrap_negative = false;
  bool has_ignored = false;  // an index equal to `ignored` gathers zero and scatters nothing
  int64_t ignored = 0;
  Error::Kind error = Error::Kind::Index;  // for an index out of range
  const char* message = nullptr;           // a literal to raise, in place of the message about the index

  SINGA_FIELDS(Indexing, extent, stride, wrap_negative, has_ignored, ignored, error, message)
};

struct ScatterOptions {
  int64_t bound = 0;     // every offset is less than this
  bool ordered = false;  // whether a GPU must reduce in the same order each time

  SINGA_FIELDS(ScatterOptions, bound, ordered)
};

// Each pixel of the result is a weighted sum of a few pixels of the source (see graph/math/resample_taps.h).
struct Resampling {
  enum class Mode { Nearest, Linear, Cubic, Reflect, Replicate };

  Mode mode = Mode::Nearest;
  bool align_corners = false;
  bool transposed = false;  // for the gradient
  double scale[2] = {};     // zero for the ratio of the sizes
  int64_t padding[2] = {};  // before the first pixel

  SINGA_FIELDS(Resampling, mode, align_corners, transposed, scale, padding)
};

struct AttentionOptions {
  bool causal = false;
  bool masked = false;
  bool drops = false;  // whether there is dropout
  bool tf32 = false;

  SINGA_FIELDS(AttentionOptions, causal, masked, drops, tf32)
};

// For one direction of an LSTM or a GRU.
struct Recurrence {
  int64_t gates() const { return is_lstm ? 4 : 3; }
  // A row that is saved for backward has the gates, then an LSTM's old c or the hidden part of a GRU's candidate, and
  // then the old h.
  int64_t saved_parts() const { return gates() + 2; }

  bool is_lstm = false;
  bool reversed = false;
  std::vector<int64_t> batch_sizes{};  // of each step

  SINGA_FIELDS(Recurrence, is_lstm, reversed, batch_sizes)
};

struct Sorting {
  bool descending = false;
  bool stable = false;
  bool sorted = false;  // whether the elements that are kept must come in order

  SINGA_FIELDS(Sorting, descending, stable, sorted)
};

}  // namespace singa
