// The table of primitives. Every native op is composed of these, and the passes know of a primitive only what its row
// says. The columns are:
//
//   1, 2  The enumerator and the name. The CPU engine calls the function <name>_kernel.
//   3     The type of its attributes, from attributes.h.
//   4, 5  Its inputs and its outputs, each as `role`, `role:layout`, or with `?` after an optional one's role.
//   6     How many scalars it takes at run time.
//   7     The dtypes that every engine takes for its first operand. An engine may support more.
//   8     Its traits.
#pragma once

#include <array>
#include <string_view>

#include "graph/ir/attributes.h"
#include "graph/ir/dtype.h"

// clang-format off
#define SINGA_PRIMITIVES(ROW) \
  /* Map, Reduce and Scatter run their program at each index of their views, which all have the same sizes. */ \
  ROW(Map, map, NoAttributes, "", "", 0, Any, kProgram | kLight | kInPlace | kRecomputable) \
  /* Some outputs are reduced, along the dimensions where their stride is zero. */ \
  ROW(Reduce, reduce, NoAttributes, "", "", 0, Any, kProgram | kLight | kInPlace) \
  /* Its one output is indirect, has a compute type, and is reduced into. */ \
  ROW(Scatter, scatter, ScatterOptions, "", "", 0, Any, kProgram | kLight | kUpdatesOutput | kSized) \
  /* Checks int64 indices, and turns them into offsets in elements, or into -1 where they are ignored. */ \
  ROW(Offsets, offsets, Indexing, "indices:dense", "offsets:dense", 0, Computed, kLight | kCanFail | kSized) \
  /* The positions of the true elements, of which there must be as many as the output has room for. */ \
  ROW(Nonzero, nonzero, NoAttributes, "flags:dense", "positions:dense", 0, Any, kLight) \
  /* 0, 1, 2, ... as int64. */ \
  ROW(Iota, iota, NoAttributes, "", "positions:dense", 0, Computed, kLight) \
  /* Philox draws from [0, 1), in the order of memory. The scalars are the seed and the counter. */ \
  ROW(Uniform, uniform, NoAttributes, "", "draws", 2, Computed, kLight) \
  ROW(Softmax, softmax, SoftmaxOptions, "rows:dense", "result:dense", 0, Float, kInPlace) \
  /* The scalar is added to the variance. */ \
  ROW(LayerNorm, layer_norm, NoAttributes, "rows:dense weight:dense bias:dense", "result:dense mean:dense rstd:dense", \
      1, Float, kLight | kInPlace | kRecomputable) \
  /* The largest or the least of each row, and the first position that holds it. NaN counts as either. */ \
  ROW(Extreme, extreme, Sorting, "rows:dense", "values:dense positions:dense", 0, Float, kNone) \
  /* Joins the rows of two matrices. If the first dies, its memory may become the result's. */ \
  ROW(Append, append, NoAttributes, "old:dense added:dense", "joined:dense", 0, Any, kLight | kSpaced) \
  /* The first few of each row, or all of it, in order. */ \
  ROW(Sort, sort, Sorting, "rows:dense", "values:dense positions:dense", 0, Computed, kNone) \
  /* The running sums of [A, N, B] along N. */ \
  ROW(Scan, scan, NoAttributes, "terms:dense", "sums:dense", 0, Computed, kNone) \
  /* The scalars are the scale, the share that is dropped, the seed and the counter. */ \
  ROW(Attention, attention, AttentionOptions, "query key:rows value:rows mask?", "result log_sum_exp", 4, Float, \
      kSpaced) \
  ROW(AttentionGrad, attention_grad, AttentionOptions, "query key value result_grad result log_sum_exp mask?", \
      "query_grad key_grad value_grad", 4, Float, kNone) \
  /* One direction of an LSTM or a GRU. Rows are the steps' batches, one after the other. A GRU has no c. */ \
  ROW(Recurrent, recurrent, Recurrence, "input_gates:dense weight:dense h:dense c_or_hidden_bias:dense", \
      "all_h:dense last_h:dense last_c?:dense saved?:dense", 0, Float, kSized) \
  ROW(RecurrentGrad, recurrent_grad, Recurrence, \
      "all_h_grad:dense weight:dense last_h_grad:dense last_c_grad?:dense saved:dense", \
      "input_gates_grad:dense h_grad:dense c_or_hidden_gates_grad:dense", 0, Float, kSized) \
  /* [B, M, K] by [B, K, N], where B is optional. The bias and the product are float32, or int32 for int8. */ \
  ROW(MatMul, matmul, MatMulOptions, "a:matrix b:matrix bias?:dense", "product:dense", 0, FloatOrHalf, kEpilogue) \
  /* Adds the product to its output. Only passes/split_rows.cpp makes these. */ \
  ROW(AddMatMul, add_matmul, MatMulOptions, "a:matrix b:matrix", "sum:dense", 0, FloatOrHalf, kUpdatesOutput) \
  /* [M, K] by the transpose of a quantized weight. The scales and zeros are [N, groups]. */ \
  ROW(QuantizedMatMul, quantized_matmul, Quantization, "a:matrix codes:dense scales zeros bias?:dense", \
      "product:dense", 0, FloatOrHalf, kEpilogue) \
  /* Groups of the rows of [M, K] by [G, K, N]; or groups of the K of [M, K] by [K, N], which give [G, M, N]. */ \
  ROW(GroupedMatMul, grouped_matmul, NoAttributes, "a:matrix b:matrix ends:dense", "product:dense", 0, Float, \
      kCanFail) \
  ROW(Resample, resample, Resampling, "source:image", "result:image", 0, Float, kNone) \
  ROW(Conv, conv, Window, "input:image weight bias?:dense", "output:image", 0, Float, kConvolution | kEpilogue) \
  ROW(ConvInputGrad, conv_input_grad, Window, "output_grad:image weight bias?:dense", "input_grad:image", 0, Float, \
      kConvolution | kEpilogue) \
  ROW(ConvWeightGrad, conv_weight_grad, Window, "output_grad:image input:image", "weight_grad:image", 0, Float, \
      kConvolution) \
  ROW(MaxPool, max_pool, Window, "input:image", "output:image indices:image", 0, Float, kNone) \
  ROW(MaxPoolGrad, max_pool_grad, Window, "output_grad:image indices:image", "input_grad:image", 0, Float, kCanFail) \
  ROW(AvgPool, avg_pool, Window, "input:image", "output:image", 0, Float, kNone) \
  ROW(AvgPoolGrad, avg_pool_grad, Window, "output_grad:image", "input_grad:image", 0, Float, kNone)

// These have no kernel: the node's HostCall does the work.
#define SINGA_HOST_CALLS(ROW) \
  ROW(Fallback, fallback, NoAttributes, "", "", 0, Any, kHostCall | kCanFail) \
  /* Starts work with other processes. Collectives keep the program's order. */ \
  ROW(Collective, collective, NoAttributes, "", "", 0, Any, kHostCall | kCanFail) \
  /* Waits for a Collective's work. Only passes/collectives.cpp makes these. */ \
  ROW(Wait, wait, NoAttributes, "", "", 0, Any, kHostCall | kCanFail)
// clang-format on

#define SINGA_OPS(ROW) SINGA_PRIMITIVES(ROW) SINGA_HOST_CALLS(ROW)

namespace singa {

enum class Op : uint8_t {
#define SINGA_ENUMERATOR(op, ...) op,
  SINGA_OPS(SINGA_ENUMERATOR)
#undef SINGA_ENUMERATOR
};

// A primitive with none of these is a heavy, pure kernel that the passes may share, drop or move, and nothing more.
enum Trait : uint32_t {
  kNone = 0,
  kProgram = 1 << 0,        // its program says what it computes and what its operands are; it takes any strides
  kHostCall = 1 << 1,       // it is not pure, so it is never shared
  kCanFail = 1 << 2,        // it can raise, so it runs even when nothing uses its result
  kLight = 1 << 3,          // it costs about one pass over its operands, and so does not end a fusion region
  kInPlace = 1 << 4,        // an output may take the memory of an input that has the same view
  kUpdatesOutput = 1 << 5,  // its output keeps what the kernel does not write
  kRecomputable = 1 << 6,   // it is cheap to run again, to save memory; a program may be inlined into its readers
  kEpilogue = 1 << 7,       // it can run a program on each finished part of its first output
  kConvolution = 1 << 8,
  kSized = 1 << 9,    // its attributes hold sizes, so no pass may rely on them, and a plan takes them from each batch
  kSpaced = 1 << 10,  // it can take blocks that have room after each row; see graph/runtime/spaced_rows.h
};

enum class DTypes : uint8_t { Any, Computed, Float, FloatOrHalf };

constexpr bool contains(DTypes set, DType dtype) {
  switch (set) {
    case DTypes::Any:
      return true;
    case DTypes::Computed:
      return dtype == compute_type(dtype);
    case DTypes::FloatOrHalf:
      return dtype == DType::F32 || dtype == DType::F16 || dtype == DType::BF16;
    case DTypes::Float:
      break;
  }
  return dtype == DType::F32;
}

struct Role {
  enum class Layout : uint8_t {
    AsRecorded,  // its kernel may rely on the strides that the recorder gave it
    Dense,       // contiguous
    Matrix,      // any strides will do
    Rows,        // its last dimension is contiguous
    Image,       // its sizes are NCHW, and passes/layout.cpp makes it channels-last
  };

  std::string_view name;
  Layout layout = Layout::AsRecorded;
  bool optional = false;
};

// One op's inputs or outputs, as the table writes them.
class Roles {
 public:
  consteval Roles(const char* words) {
    for (std::string_view text = words; !text.empty();) {
      const std::string_view word = text.substr(0, text.find(' '));
      text.remove_prefix(std::min(text.size(), word.size() + 1));
      const size_t colon = word.find(':');
      Role& role = roles_[size_++];
      role.name = word.substr(0, colon);
      role.optional = role.name.ends_with('?');
      role.name.remove_suffix(role.optional);
      if (colon != word.npos) role.layout = layout_named(word.substr(colon + 1));
      required_ += !role.optional;
    }
  }

  constexpr size_t required() const { return required_; }
  constexpr size_t size() const { return size_; }
  // Past the last role, as for a program's or an epilogue's operands, it is a blank one.
  constexpr Role operator[](size_t i) const { return i < size_ ? roles_[i] : Role(); }

 private:
  static consteval Role::Layout layout_named(std::string_view name) {
    if (name == "dense") return Role::Layout::Dense;
    if (name == "matrix") return Role::Layout::Matrix;
    if (name == "rows") return Role::Layout::Rows;
    if (name == "image") return Role::Layout::Image;
    throw "a role's layout must be dense, matrix, rows or image";
  }

  std::array<Role, 8> roles_{};
  size_t size_ = 0;
  size_t required_ = 0;
};

struct OpInfo {
  const char* name;
  Roles inputs;
  Roles outputs;
  int scalars;
  DTypes dtypes;
  uint32_t traits;
};

inline constexpr OpInfo kOps[] = {
#define SINGA_INFO(op, name, Attributes, inputs, outputs, scalars, dtypes, traits) \
  {#name, inputs, outputs, scalars, DTypes::dtypes, traits},
    SINGA_OPS(SINGA_INFO)
#undef SINGA_INFO
};

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }
constexpr bool has(Op op, Trait trait) { return (info(op).traits & trait) != 0; }

constexpr bool runs_program(Op op) { return has(op, kProgram); }
constexpr bool is_host_call(Op op) { return has(op, kHostCall); }
constexpr bool can_fail(Op op) { return has(op, kCanFail); }

}  // namespace singa
