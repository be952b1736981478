// The c10d ops. Each hands the group's CPU backend views of the device's memory.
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
#include "graph/buffer.h"

namespace singa::aten {
namespace {

using torch::jit::Stack;
using WorkRef = c10::intrusive_ptr<c10d::Work>;

std::atomic<bool> any_recorded{false};

void flush() {
  any_recorded = false;
  interpreter().without_gil([] { buffer::flush("collective"); });
}

bool in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

void flush_after_backward() {
  torch::autograd::Engine& engine = torch::autograd::Engine::get_default_engine();
  // In two hops, to come after the callback in which DDP copies its buckets to the gradients.
  engine.queue_callback([&engine] {
    engine.queue_callback([] {
      if (any_recorded) flush();
    });
  });
}

// Host views of the tensors, with nothing pending that reads or writes them.
std::vector<Tensor> settle(const std::vector<Tensor>& tensors, size_t written) {
  for (size_t i = 0; i < written; ++i) resolve(tensors[i], true);  // ends any copy-on-write sharing
  flush();
  std::vector<Tensor> hosts;
  for (const Tensor& tensor : tensors) hosts.push_back(host_view(tensor, "collective"));
  return hosts;
}

class CollectiveCall final : public HostCall {
 public:
  explicit CollectiveCall(Exchange start) : start_(std::move(start)) {}

  // Every operand is an input, so it has memory when the call runs.
  void add(Node& node, const Tensor& tensor, bool written) {
    const auto [block, layout] = resolve(tensor, written);
    operands_.push_back({layout, block ? block->bytes : 0});
    if (layout.numel() == 0) return;
    node.inputs.push_back({block, view_of(layout)});
    if (written) node.outputs.push_back(node.inputs.back());
  }

  void run(std::span<Memory* const> inputs, std::span<Memory* const>) override try {
    std::vector<Tensor> hosts;
    auto input = inputs.begin();
    for (const auto& [layout, bytes] : operands_)
      hosts.push_back(
          tensor_on(layout.numel() > 0 ? host_storage((*input++)->data(), bytes) : host_storage(nullptr, 0), layout));
    const PlainDispatch plain;
    finish_ = start_(hosts);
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
  std::vector<std::pair<Layout, int64_t>> operands_;
};

// Stands for the CPU backend's work, or for a recorded collective, which later ops follow by themselves.
class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(WorkRef host, std::vector<Tensor> tensors, size_t results)
      : host_(std::move(host)), results_(tensors.begin(), tensors.begin() + results) {
    for (const Tensor& tensor : tensors) blocks_.push_back(tensor.is_sparse() ? nullptr : resolve(tensor, false).first);
  }

  // The backend does not own the memory that it works on.
  ~DeviceWork() override {
    if (!host_ || waited_ || host_->isCompleted()) return;
    try {
      host_->getFuture()->addCallback([blocks = std::move(blocks_)](c10::ivalue::Future&) {});
    } catch (const c10::Error&) {
      // A send or a receive has no future, and is given up with its work.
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

  bool wait(std::chrono::milliseconds timeout) override { return waited_ = !host_ || host_->wait(timeout); }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const c10::TypePtr type = c10::ListType::ofTensors();
    if (!host_) {
      const auto done = c10::make_intrusive<c10::ivalue::Future>(type);
      done->markCompleted(results_);
      return done;
    }
    return host_->getFuture()->then(
        [results = results_](c10::ivalue::Future& host) { return host.value(), c10::IValue(results); }, type);
  }

 private:
  const WorkRef host_;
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

// Null for an op that blocks and returns nothing.
WorkRef call_backend(const c10::OperatorHandle& op, Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack.empty() ? nullptr : stack.back().toCustomClass<c10d::Work>();
}

// Its result has a size that depends on data, so it runs now, on copies.
void run_sparse(const c10::OperatorHandle& op, const Stack& arguments, const std::vector<Tensor>& tensors) {
  flush();
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) copies.push_back(tensor.cpu());
  const WorkRef work = call_backend(op, with_tensors(arguments, copies));
  interpreter().without_gil([&] { work->wait(); });
  const std::vector<Tensor> sums = work->result();
  for (size_t i = 0; i < std::min(sums.size(), tensors.size()); ++i) tensors[i].copy_(sums[i].to(kDevice));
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
      if (any_recorded) flush();  // the other ranks may have started those already
      return op.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
    }
    TORCH_CHECK(std::ranges::all_of(tensors, &Tensor::is_privateuseone), name_,
                ": Expected all tensors to be on the same device, but only some are on singa:0");

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Stack arguments = torch::jit::pop(*stack, count);
    WorkRef work;
    if (tensors[0].is_sparse()) {
      run_sparse(op, arguments, tensors);
    } else if (in_backward() && involves_all_ranks()) {
      // With no tensors in it: a node holds only blocks.
      const Stack bare =
          with_tensors(arguments, std::vector(tensors.size(), Tensor(at::detail::empty_cpu({0}, at::kByte))));
      exchange(name_.c_str(), tensors, written, [op, bare](const std::vector<Tensor>& hosts) {
        return [work = call_backend(op, with_tensors(bare, hosts))] { work->wait(); };
      });
    } else {
      work = call_backend(op, with_tensors(arguments, settle(tensors, written)));
    }
    const size_t returns = op.schema().returns().size();
    if (returns == 2) stack->push_back(arguments[0]);
    if (returns > 0) stack->emplace_back(WorkRef(c10::make_intrusive<DeviceWork>(work, tensors, written)));
  }

 private:
  // A barrier is for the host's sake, and a send or a receive may wait for one that is called later.
  bool involves_all_ranks() const {
    return std::ranges::none_of(std::array{"barrier", "send", "recv"},
                                [&](const char* word) { return name_.find(word) != std::string::npos; });
  }

  const std::string name_;
};

}  // namespace

void exchange(const char* name, const std::vector<Tensor>& tensors, size_t written, Exchange start) {
  if (!in_backward()) return start(settle(tensors, written))();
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

// Under BackendSelect, which also sees the collectives on other devices.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::CPU)) {
    if (!name.name.starts_with("c10d::") || name.name == "c10d::check_for_nan") continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<C10dKernel>(name.name)));
  }
}

}  // namespace singa::aten
