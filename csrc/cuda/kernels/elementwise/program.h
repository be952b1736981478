// The code that the machine of program.cu runs, and the layout of its work.
#pragma once

#include "cuda/kernels/check.h"
#include "graph/runtime/node.h"

namespace singa::cuda::program {

// Elements that a thread takes through each step together. They share its decoding, and their loads overlap.
constexpr int kMaxBatch = 4;
// Programs travel in a kernel's parameters, which hold 4 KiB, if they fit.
constexpr int kInlineWords = 500;

// One word of code. A Scalar is followed by its value; a step that touches memory by an address and a stride for
// each axis. `result` and `arguments` number a thread's slots.
struct Step {
  enum class Kind : uint8_t {
    Load,
    Gather,  // at the offsets in arguments[0]
    Scalar,
    Cast,   // from the compute type DType(function)
    Apply,  // Formula(function)
    Store,
    Scatter,   // with ReduceOp(function), at the offsets in arguments[1]
    ReduceOp,  // values of the compute type `dtype` into the total in `result`
    Finish,    // stores the total in `result`
  };

  Kind kind;
  DType dtype;
  uint8_t function, result;
  uint8_t arguments[kMaxArguments];
};

// The code opens with the sizes of the axes: the reduced ones and then the kept ones, each innermost first.
// A job is one position on the kept axes, and a turn one on the reduced axes. A Map's jobs have one turn.
struct Layout {
  Guard guard;
  int64_t blocks;  // that share out the jobs
  int64_t jobs, turns;
  // If above one, the last axis is of this size, and the jobs along it share out the same turns.
  int64_t splits;
  // A thread's elements lie `batch_gap` apart on this axis. Its size in the code is the gap, and not `batch_size`.
  int64_t batch_size, batch_gap;
  int64_t batch_axis;
  int rank, reduced_rank;
  int team;           // the threads that share a job: a power of two
  int team_adjacent;  // else neighbouring threads have neighbouring jobs
  int body_end, end;  // of the code. All steps after the body are Finish.
};

// A replayed launch is updated if any byte of its parameters differs, so they have no padding.
static_assert(std::has_unique_object_representations_v<Layout>);

constexpr int kLayoutWords = sizeof(Layout) / sizeof(int64_t);

// One entry after another, each a Layout and its code. They take the grid's blocks in turn.
struct InlinePrograms {
  int64_t words[kInlineWords];
};

struct UploadedProgram {
  const int64_t* entry;
};

}  // namespace singa::cuda::program
