// What runs kernels and owns their memory: the CPU's cores, or a GPU.
#pragma once

#include <functional>

#include "graph/ir/graph.h"
#include "graph/runtime/packed_weight.h"

namespace singa {

// An engine that runs behind the host numbers its kernels' checks of data; see open_checks.h.
using CheckSet = uint64_t;
constexpr int kMostOpenChecks = 64;
using FailedChecks = std::vector<std::pair<int, Error>>;

struct Arguments {
  char* const* inputs;    // the first element of each view
  char* const* outputs;   // these follow the inputs in one array
  const Scalar* scalars;  // of the whole batch
  int threads;
  bool has_packed_weight = false;  // the second input is in the task's weight_format
  // For a kSpaced op: how many bytes apart the rows of its first three operands lie, or zero if as their views say.
  std::array<int64_t, 3> pitches{};
  int check = 0;       // the number of this kernel's check, if its op can fail
  CheckSet guard = 0;  // it must write no output if one of these has failed
};

// A task, prepared once for its shapes and strides. It throws Error before it writes anything.
using Kernel = std::function<void(const Arguments&)>;

// For each input, the output that shares its memory, or -1.
using InputAliases = std::vector<int>;

// The defaults are those of an engine that computes in the host's memory, and has finished when a kernel returns. Any
// other runs its work in order, behind the host, and its functions throw Error.
class Engine {
 public:
  virtual ~Engine() = default;

  // Whether it has a kernel for the primitive with a first operand of this dtype.
  virtual bool supports(Op op, DType dtype) const = 0;
  // Whether this task's kernel can run an epilogue, given that its op's row says so. Of the task's sizes, only
  // is_depthwise may matter.
  virtual bool takes_epilogue(const Task& task) const;
  // Whether those kernels can run this program. If it reduces, that is a sum for each column of the result.
  virtual bool runs_as_epilogue(const Program& program) const;
  // Whether a product can read its right operand, or attention its keys and values, in this dtype beside a wider float.
  virtual bool widens_weights(DType /*dtype*/) const { return false; }
  // The form in which the task's kernel can also take its second input, if there is one.
  virtual WeightFormat weight_format(const Task& /*task*/) const { return {}; }
  // Whether the framework's own large products of this dtype use hardware that ours do not.
  virtual bool is_outrun_in(DType /*dtype*/) const { return false; }
  // Whether its products are so fast that the bytes which a step moves decide its time.
  virtual bool is_bound_by_traffic() const { return false; }
  // The bytes at a multiple of which a factor's rows must begin, for a product to read it at full speed.
  virtual int64_t row_alignment() const { return 1; }
  virtual bool has_tf32() const { return false; }
  virtual Kernel prepare(const Task& task, const InputAliases& aliases) const = 0;

  // Whether the task's kernel heeds a guard.
  virtual bool can_guard(const Task& /*task*/) const { return false; }
  // Waits for the checks that its kernels have begun, whose numbers are then free again.
  virtual FailedChecks finish_checks() { return {}; }

  virtual int device_count() const { return 1; }
  // Which device the process drives. This comes before anything else is done with it.
  virtual void choose_device(int /*index*/) {}

  virtual bool uses_host_memory() const { return true; }
  // Whether the framework's own CUDA kernels can work on its memory, in the default stream.
  virtual bool shares_cuda_memory() const { return false; }
  virtual int64_t capacity() const;
  // What is left of that for the device's tensors, beside all else that uses the same memory. It may take microseconds.
  virtual int64_t capacity_left() const;
  // At least the scratch memory that the task's kernel takes.
  virtual int64_t most_scratch(const Task& /*task*/, int /*threads*/) const { return 0; }

  // The next four manage memory that is not the host's, which memory.cpp pools by itself. `release` never waits, so
  // deleters may call it.
  virtual char* allocate(int64_t /*bytes*/) { return nullptr; }  // null if there is no room
  virtual void release(char* /*data*/) {}
  virtual int64_t reserved() const { return 0; }
  virtual void trim() {}
  // Host memory that the engine copies from by itself, or null. `release_pinned` never waits.
  virtual char* allocate_pinned(int64_t /*bytes*/) { return nullptr; }
  virtual void release_pinned(char* /*data*/) {}

  virtual void upload(char* to, const void* from, int64_t bytes);
  // The same, but the host's bytes may be read later if they are pinned.
  virtual void start_upload(char* to, const void* from, int64_t bytes) { upload(to, from, bytes); }
  virtual void download(void* to, const char* from, int64_t bytes);
  // Starts the kernels that it has been holding back.
  virtual void submit() {}
  // Keeps the owner of memory that those kernels may use. It never waits.
  virtual void keep_until_submitted(std::shared_ptr<void> /*owner*/) {}
  virtual void wait() {}
};

// The process's engine. It is set once, before the device is registered, and lives until the process ends.
Engine& engine();
void set_engine(Engine& chosen);

}  // namespace singa
