// The c10d ops. Each stages the device's memory for the group's CPU backend, or with the GPU engine to its CUDA one.
//
// A rank that only recorded a collective would keep the others waiting until its next flush, perhaps
// for ever. So only a backward pass records them, and it flushes as it ends. That keeps the forward
// and backward passes of a DDP step in one graph, with the gradients' traffic overlapping its kernels.
#include "aten/collectives.h"

#include <torch/csrc/autograd/engine.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "aten/device.h"
#include "aten/errors.h"
#include "aten/fallback/fallback.h"
#include "aten/stage.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

using torch::jit::Stack;
using WorkRef = c10::intrusive_ptr<c10d::Work>;

std::atomic<bool> any_recorded{false};
std::atomic<int64_t> recorded_and_started{0};

void flush() {
  any_recorded = false;
  interpreter().without_gil([] { buffer::flush("collective"); });
}

bool in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

void flush_after_backward() {
  torch::autograd::Engine& engine = torch::autograd::Engine::get_default_engine();
  // One callback queues another, so that the flush comes after the callback in which DDP copies its buckets to the
  // gradients.
  engine.queue_callback([&engine] {
    engine.queue_callback([] {
      if (any_recorded) flush();
    });
  });
}

Stage::Use use_of(bool written) { return written ? Stage::Use::Update : Stage::Use::Read; }

// Waiting for NCCL makes the current stream wait, so it has to be ours.
std::function<void()> finish_on_stage(std::function<void()> wait, Stage& stage) {
  return [wait = std::move(wait), put_back = stage.leave(), device = stage.device()] {
    const Stage again(device);
    wait();
    put_back();
  };
}

// Starts the exchange with nothing pending that reads or writes the tensors.
std::function<void()> start_now(const std::vector<Tensor>& tensors, size_t written, const Exchange& start) {
  for (size_t i = 0; i < written; ++i) resolve(tensors[i], true);  // ends any copy-on-write sharing
  flush();
  Stage stage(nearest_device());
  std::vector<Tensor> shown;
  for (const Tensor& tensor : tensors) {
    const auto [block, layout] = resolve(tensor, false);
    char* const data = block ? buffer::read(*block, "collective") : nullptr;
    shown.push_back(stage.tensor(data, block ? block->bytes : 0, layout, use_of(shown.size() < written)));
  }
  return finish_on_stage(start(shown), stage);
}

class CollectiveCall final : public HostCall {
 public:
  explicit CollectiveCall(Exchange start) : start_(std::move(start)) {}

  // Every operand is an input, so it has memory when the call runs.
  void add(Node& node, const Tensor& tensor, bool written) {
    const auto [block, layout] = resolve(tensor, written);
    operands_.push_back({layout, layout.numel() > 0 ? block->bytes : 0, written});
    if (layout.numel() == 0) return;
    node.inputs.push_back({block, view_of(layout)});
    if (written) node.outputs.push_back(node.inputs.back());
  }

  void run(std::span<Memory* const> inputs, std::span<Memory* const>) override try {
    Stage stage(nearest_device());
    std::vector<Tensor> shown;
    auto input = inputs.begin();
    for (const auto& [layout, bytes, written] : operands_)
      shown.push_back(stage.tensor(bytes > 0 ? (*input++)->data() : nullptr, bytes, layout, use_of(written)));
    const PlainDispatch plain;
    ++recorded_and_started;
    finish_ = finish_on_stage(start_(shown), stage);
  } catch (const c10::Error&) {
    rethrow_as_error();
  }

  void wait() override try {
    if (finish_) std::exchange(finish_, {})();
  } catch (const c10::Error&) {
    rethrow_as_error();
  }

 private:
  Exchange start_;
  std::function<void()> finish_;
  std::vector<std::tuple<Layout, int64_t, bool>> operands_;
};

// Wraps the backend's Work. For a recorded collective it is complete at once, because the graph orders later ops.
class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(WorkRef host, std::function<void()> finish, std::vector<Tensor> tensors, size_t results)
      : host_(std::move(host)), finish_(std::move(finish)), results_(tensors.begin(), tensors.begin() + results) {
    for (const Tensor& tensor : tensors) blocks_.push_back(tensor.is_sparse() ? nullptr : resolve(tensor, false).first);
  }

  // The backend does not own the memory that it works on, so the blocks are kept alive until it has finished.
  ~DeviceWork() override {
    if (!host_ || waited_ || host_->isCompleted()) return;
    try {
      host_->getFuture()->addCallback([blocks = std::move(blocks_)](c10::ivalue::Future&) {});
    } catch (const c10::Error&) {
      // A send or a receive has no future, and ends when its Work is destroyed.
    }
  }

  bool isCompleted() override { return !host_ || host_->isCompleted(); }
  bool isSuccess() const override { return !host_ || host_->isSuccess(); }
  std::exception_ptr exception() const override { return host_ ? host_->exception() : nullptr; }
  int sourceRank() const override { return host_ ? host_->sourceRank() : Work::sourceRank(); }
  std::vector<Tensor> result() override { return results_; }

  void abort() override {
    if (host_) host_->abort();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (host_ && !host_->wait(timeout)) return false;
    if (!waited_.exchange(true) && finish_) finish_();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const c10::TypePtr type = c10::ListType::ofTensors();
    if (!host_) {
      const auto done = c10::make_intrusive<c10::ivalue::Future>(type);
      done->markCompleted(results_);
      return done;
    }
    return host_->getFuture()->then(
        [results = results_](c10::ivalue::Future& host) {
          host.value();
          return c10::IValue(results);
        },
        type);
  }

 private:
  const WorkRef host_;
  const std::function<void()> finish_;
  const std::vector<Tensor> results_;
  std::vector<BlockRef> blocks_;
  std::atomic<bool> waited_{false};
};

// The arguments, with the tensors in them replaced in order.
c10::IValue replace_tensors(const c10::IValue& value, const Tensor*& next) {
  if (value.isTensor()) return *next++;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(replace_tensors(item, next));
  return list;
}

Stack with_tensors(c10::ArrayRef<c10::IValue> arguments, const std::vector<Tensor>& tensors) {
  Stack stack;
  const Tensor* next = tensors.data();
  for (const c10::IValue& argument : arguments) stack.push_back(replace_tensors(argument, next));
  return stack;
}

// Null if there is nothing to wait for: the op returns nothing, or the backend has run it synchronously, as NCCL does.
WorkRef call_backend(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, std::vector<Tensor> tensors) {
  // NCCL goes by the number of elements in these two, and libraries rely on that. Gloo would compare their shapes.
  if (const std::string& name = op.operator_name().name;
      name == "c10d::_allgather_base_" || name == "c10d::_reduce_scatter_base_") {
    for (Tensor& tensor : tensors) tensor = tensor.is_contiguous() ? tensor.view(-1) : tensor;
  }
  Stack stack = with_tensors(arguments, tensors);
  op.redispatchBoxed(c10::DispatchKeySet(tensors[0].is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
                     &stack);
  return stack.empty() ? nullptr : stack.back().toCustomClass<c10d::Work>();
}

// The size of a sparse result depends on data, so the collective runs now, on host copies.
void run_sparse(const c10::OperatorHandle& op, const Stack& arguments, const std::vector<Tensor>& tensors) {
  flush();
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) copies.push_back(tensor.cpu());
  const WorkRef work = call_backend(op, arguments, copies);
  if (work) interpreter().without_gil([&] { work->wait(); });
  const std::vector<Tensor> sums = work ? work->result() : copies;
  for (size_t i = 0; i < std::min(sums.size(), tensors.size()); ++i) tensors[i].copy_(sums[i].to(the_device));
}

class C10dKernel final : public c10::OperatorKernel {
 public:
  explicit C10dKernel(std::string name) : name_(std::move(name)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const size_t count = op.schema().arguments().size();
    std::vector<Tensor> tensors;
    size_t written = 0;  // what an op writes is always its first argument
    for (size_t i = 0; i < count; ++i) {
      for_each_tensor(torch::jit::peek(*stack, i, count), [&](const Tensor& tensor) { tensors.push_back(tensor); });
      if (i == 0 && name_ != "c10d::send") written = tensors.size();
    }
    if (std::ranges::none_of(tensors, &Tensor::is_privateuseone)) {
      if (any_recorded) flush();  // the other ranks may be waiting in the recorded collectives
      return op.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
    }
    TORCH_CHECK(std::ranges::all_of(tensors, &Tensor::is_privateuseone), name_,
                ": Expected all tensors to be on the same device, but only some are on ", the_device);

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Stack arguments = torch::jit::pop(*stack, count);
    WorkRef work;
    std::function<void()> finish;
    if (tensors[0].is_sparse()) {
      run_sparse(op, arguments, tensors);
    } else if (in_backward() && involves_all_ranks()) {
      // The arguments are kept without their tensors, because a node may hold only blocks.
      const Stack bare =
          with_tensors(arguments, std::vector(tensors.size(), Tensor(at::detail::empty_cpu({0}, at::kByte))));
      exchange(name_.c_str(), tensors, written, [op, bare](const std::vector<Tensor>& hosts) {
        return [work = call_backend(op, bare, hosts)] {
          if (work) work->wait();
        };
      });
    } else {
      // A backend's future cannot stand for a GPU's tensors. Waiting for NCCL only orders the streams.
      const bool waits = !engine().uses_host_memory() && !is_point_to_point();
      finish = start_now(tensors, written, [&](const std::vector<Tensor>& shown) {
        work = call_backend(op, arguments, shown);
        return [work, waits] {
          if (work && (waits || engine().shares_cuda_memory())) work->wait();
        };
      });
      if (waits) {
        interpreter().without_gil(std::exchange(finish, {}));
        work.reset();
      }
    }
    const size_t returns = op.schema().returns().size();
    if (returns == 2) stack->push_back(arguments[0]);
    if (returns > 0) stack->emplace_back(WorkRef(c10::make_intrusive<DeviceWork>(work, finish, tensors, written)));
  }

 private:
  bool is_named(const char* word) const { return name_.find(word) != std::string::npos; }
  bool is_point_to_point() const { return is_named("send") || is_named("recv"); }
  // These are never recorded: a barrier has to block the host, and a send or a receive may wait for a later one.
  bool involves_all_ranks() const { return !is_named("barrier") && !is_point_to_point(); }

  const std::string name_;
};

}  // namespace

void exchange(const char* name, const std::vector<Tensor>& tensors, size_t written, Exchange start) {
  if (!in_backward()) return start_now(tensors, written, start)();
  Node node;
  node.name = name;
  node.operation.op = Op::Collective;
  const auto call = std::make_shared<CollectiveCall>(std::move(start));
  for (size_t i = 0; i < tensors.size(); ++i) call->add(node, tensors[i], i < written);
  node.call = call;
  any_recorded = true;
  flush_after_backward();
  buffer::record(std::move(node));
}

int64_t recorded_collectives_started() { return recorded_and_started; }

// Registered under BackendSelect, so that a collective on another device also flushes the recorded ones first.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::CPU)) {
    if (!name.name.starts_with("c10d::") || name.name == "c10d::check_for_nan") continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<C10dKernel>(name.name)));
  }
}

}  // namespace singa::aten
