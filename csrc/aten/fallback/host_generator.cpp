#include "aten/fallback/host_generator.h"

#include "aten/fallback/fallback.h"
#include "aten/transfer.h"
#include "graph/runtime/tape.h"

namespace singa::aten {
namespace {

std::atomic<bool> accepts_host_generators{false};

}  // namespace

void accept_host_generators() { accepts_host_generators = true; }

bool is_accepted_host_generator(const c10::IValue& value) {
  if (!value.isGenerator() || !accepts_host_generators) return false;
  const at::Generator generator = value.toGenerator();
  return generator.defined() && generator.device().is_cpu();
}

void draw_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  admit_fallback(op);
  Capture::note_host_effect();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  torch::jit::Stack call = torch::jit::pop(*stack, declared.size());
  std::vector<std::pair<Tensor, Tensor>> written;  // each with its copy on the host
  for (size_t i = 0; i < call.size(); ++i) {
    if (call[i].isDevice()) {
      check_device_index(call[i].toDevice().index());
      call[i] = c10::Device(c10::kCPU);
    }
    call[i] = map_tensors(call[i], [&](const Tensor& tensor) {
      const Tensor host = tensor.cpu();
      if (declared[i].alias_info() && declared[i].alias_info()->isWrite()) written.emplace_back(tensor, host);
      return host;
    });
  }
  {
    const PlainDispatch plain;
    op.callBoxed(call);
  }
  for (const auto& [tensor, host] : written) tensor.resize_(host.sizes()).copy_(host);
  for (const c10::IValue& result : call) {
    stack->push_back(map_tensors(result, [&](const Tensor& host) {
      const auto same = std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(host); });
      return same != written.end() ? same->first : to_device(host);
    }));
  }
}

}  // namespace singa::aten
