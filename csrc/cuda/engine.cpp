#include "cuda/engine.h"

#include "cuda/checks.h"
#include "cuda/context.h"
#include "cuda/kernels/kernels.h"
#include "cuda/locked_pages.h"
#include "cuda/pool.h"
#include "cuda/stream.h"
#include "cuda/task_log.h"
#include "cuda/triton.h"
#include "cuda/uploads.h"
#include "graph/ir/program.h"
#include "graph/runtime/engine.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {
namespace {

// A generated kernel is lowered again for each new size, in about the time that the precompiled one takes for this
// many times the elements from which it is otherwise used.
constexpr int64_t kVaryingSizeFactor = 16;

using Prepare = Kernel (*)(const Task& task, const InputAliases& aliases);

template <Kernel (*precompiled)(const Task&)>
Kernel in_cuda(const Task& task, const InputAliases&) {
  return precompiled(task);
}

Kernel convolution_kernel(const Task& task, const InputAliases& aliases) {
  return is_depthwise(task) ? depthwise_kernel(task) : triton_kernel(task, aliases);
}

// Triton has no translation of these, so only the precompiled kernel runs them.
bool has_rare_formula(const Program& program) {
  return std::ranges::any_of(program, [](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::Apply && Formula{instruction.function} >= kFirstRareFormula;
  });
}

// Null for a primitive that has no kernel here.
Prepare kernel_for(Op op) {
  switch (op) {
    case Op::Map:
      return in_cuda<small_map_kernel>;
    case Op::Reduce:
    case Op::Scatter:
      return in_cuda<program_kernel>;
    case Op::Offsets:
      return in_cuda<offsets_kernel>;
    case Op::Iota:
      return in_cuda<iota_kernel>;
    case Op::Uniform:
      return in_cuda<uniform_kernel>;
    case Op::Sort:
      return in_cuda<sort_kernel>;
    case Op::Scan:
      return in_cuda<scan_kernel>;
    case Op::Resample:
      return in_cuda<resample_kernel>;
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::AvgPool:
    case Op::AvgPoolGrad:
      return in_cuda<pool_kernel>;
    case Op::Conv:
    case Op::ConvInputGrad:
    case Op::ConvWeightGrad:
      return convolution_kernel;
    case Op::Softmax:
    case Op::MatMul:
    case Op::Attention:
    case Op::AttentionGrad:
    case Op::Recurrent:
    case Op::RecurrentGrad:
      return triton_kernel;
    default:
      return nullptr;
  }
}

class GpuEngine final : public Engine {
 public:
  GpuEngine(bool shared_with_framework, int64_t generate_from)
      : shared_with_framework_(shared_with_framework), generate_from_(generate_from) {}

  bool supports(Op op, DType dtype) const override {
    const bool on_tensor_cores = has(op, kConvolution) || op == Op::Attention || op == Op::AttentionGrad;
    return kernel_for(op) && contains(on_tensor_cores ? DTypes::FloatOrHalf : info(op).dtypes, dtype);
  }
  bool takes_epilogue(const Task& task) const override { return !is_depthwise(task); }
  bool runs_as_epilogue(const Program& program) const override { return !has_rare_formula(program); }
  bool is_bound_by_traffic() const override { return true; }
  int64_t row_alignment() const override { return kVectorBytes; }
  bool has_tf32() const override { return true; }

  // Programs' stores are guarded, and an epilogue makes all of its task's.
  bool can_guard(const Task& task) const override { return !task.operation.program.empty(); }
  FailedChecks finish_checks() override { return cuda::finish_checks(); }

  Kernel prepare(const Task& task, const InputAliases& aliases) const override {
    const int64_t elements = task.outputs[0].view.numel() / (task.sizes_vary ? kVaryingSizeFactor : 1);
    const bool is_generated = (task.op() == Op::Map || task.op() == Op::Reduce) && elements >= generate_from_;
    const Prepare make =
        is_generated && !has_rare_formula(task.operation.program) ? triton_kernel : kernel_for(task.op());
    return [task = std::make_shared<const Task>(task), kernel = make(task, aliases)](const Arguments& arguments) {
      launch_conflicting(footprint_of(*task, arguments));
      if (task_log) task_log->push_back({task, launches_made()});
      kernel(arguments);
    };
  }

  int device_count() const override { return gpus().size(); }
  void choose_device(int index) override { choose_gpu(index); }

  bool uses_host_memory() const override { return false; }
  bool shares_cuda_memory() const override { return shared_with_framework_; }
  int64_t capacity() const override { return chosen_gpu().bytes; }

  char* allocate(int64_t bytes) override {
    char* const data = pool::allocate(bytes);
    // It may be a kernel's scratch memory, which is no operand.
    if (data) launch_conflicting({touch_of(data, bytes, true)});
    return data;
  }
  void release(char* data) override { pool::release(data); }
  int64_t reserved() const override { return pool::reserved() + upload_buffer_bytes(); }
  void trim() override {
    pool::trim();
    free_upload_buffers();
    locked_pages::trim();
  }

  char* allocate_pinned(int64_t bytes) override { return locked_pages::allocate(bytes); }
  void release_pinned(char* data) override { locked_pages::release(data); }

  void upload(char* to, const void* from, int64_t bytes) override { cuda::upload(to, from, bytes); }
  void start_upload(char* to, const void* from, int64_t bytes) override { cuda::start_upload(to, from, bytes); }
  void download(void* to, const char* from, int64_t bytes) override { cuda::download(to, from, bytes); }
  void submit() override { cuda::submit(); }
  void keep_until_submitted(std::shared_ptr<void> owner) override { cuda::keep_until_submitted(std::move(owner)); }
  void wait() override { cuda::wait(); }

 private:
  bool shared_with_framework_;
  int64_t generate_from_;
};

}  // namespace

Engine& open_engine(bool shared_with_framework, int64_t generate_from) {
  return never_destroyed<GpuEngine>(shared_with_framework, generate_from);
}

}  // namespace singa::cuda
