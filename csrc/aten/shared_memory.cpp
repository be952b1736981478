#include "aten/shared_memory.h"

#include "graph/runtime/buffer.h"
#include "graph/runtime/engine.h"

namespace singa::aten {
namespace {

class Share {
 public:
  explicit Share(BlockRef block) : block_(std::move(block)) { ++block_->shares; }
  Share(const Share&) = delete;
  ~Share() {
    block_->stamp = 0;
    --block_->shares;
  }

 private:
  const BlockRef block_;
};

}  // namespace

Tensor share_memory(const Tensor& tensor) {
  const c10::Device device = engine().uses_host_memory() ? c10::kCPU : c10::Device(c10::kCUDA, the_device.index());
  const auto [block, layout] = resolve(tensor, true);
  c10::DataPtr data(nullptr, device);
  if (block) {
    auto share = std::make_unique<Share>(block);
    char* const memory = buffer::settle(*block, "to_host");
    data = {memory, share.release(), [](void* owner) { delete static_cast<Share*>(owner); }, device};
  }
  return tensor_on(c10::Storage(c10::Storage::use_byte_size_t(), block ? block->bytes : 0, std::move(data)), layout);
}

}  // namespace singa::aten
