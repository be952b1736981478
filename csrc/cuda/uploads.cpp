#include "cuda/uploads.h"

#include <atomic>
#include <cstring>
#include <deque>

#include "cuda/locked_pages.h"
#include "cuda/stream.h"
#include "graph/support/dims.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {
namespace {

// A smaller copy takes no longer than the events between two streams do.
constexpr int64_t kLeastBytesBesideKernels = 1 << 20;
// The GPU reads one buffer while the host fills the next.
constexpr int64_t kHostBufferBytes = 8 << 20, kHostBufferAlignment = 256;
constexpr int64_t kDeviceBufferBytes = 32 << 20;
// The host can run this far ahead of the GPU, on each side of the bus.
constexpr int64_t kMostBytesAhead = 256 << 20;

struct UploadBuffer {
  char* data = nullptr;
  Event emptied{};
};

// Buffers in the order of their last use. There are only as many as have been needed at once.
class BufferQueue {
 public:
  BufferQueue(int64_t bytes, char* (*allocate)(int64_t)) : bytes_(bytes), allocate_(allocate) {}

  // The buffer may not be empty yet, if there can be no more. Null if there is none at all.
  UploadBuffer* next() {
    const bool is_busy = buffers.empty() || !buffers.front().emptied.has_passed();
    if (is_busy && std::ssize(buffers) * bytes_ < kMostBytesAhead) {
      if (char* const data = allocate_(bytes_)) return &buffers.emplace_back(UploadBuffer{data});
    }
    if (buffers.empty()) return nullptr;
    buffers.push_back(std::move(buffers.front()));
    buffers.pop_front();
    return &buffers.back();
  }

  std::deque<UploadBuffer> buffers;

 private:
  int64_t bytes_;
  char* (*allocate_)(int64_t);
};

// Sends pageable memory down one stream, through locked buffers.
class Staging {
 public:
  void send(char* to, const char* from, int64_t bytes, CUstream stream) {
    for (int64_t done = 0, piece; done < bytes; done += piece) {
      if (used_ == kHostBufferBytes && !turn(stream)) {
        // With no locked memory, the driver stages the bytes itself before it returns.
        SINGA_CU(cuMemcpyHtoDAsync, device_pointer(to + done), from + done, bytes - done, stream);
        return;
      }
      piece = std::min(bytes - done, kHostBufferBytes - used_);
      char* const staged = current_->data + used_;
      std::memcpy(staged, from + done, piece);
      used_ += round_up(piece, kHostBufferAlignment);
      SINGA_CU(cuMemcpyHtoDAsync, device_pointer(to + done), staged, piece, stream);
    }
  }

 private:
  bool turn(CUstream stream) {
    if (current_) current_->emptied.record(stream);
    if (!(current_ = queue_.next())) return false;
    if (!current_->emptied.has_passed()) current_->emptied.wait();
    used_ = 0;
    return true;
  }

  BufferQueue queue_{kHostBufferBytes, locked_pages::allocate};
  UploadBuffer* current_ = nullptr;
  int64_t used_ = kHostBufferBytes;
};

std::atomic<int64_t> device_buffer_bytes{0};

char* allocate_device_buffer(int64_t bytes) {
  CUdeviceptr data;
  const CUresult result = driver.cuMemAlloc(&data, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  check(result, "cuMemAlloc");
  device_buffer_bytes += bytes;
  return reinterpret_cast<char*>(data);
}

// Guarded by the context's lock.
struct Uploads {
  Staging with_kernels, beside_kernels;
  BufferQueue device_buffers{kDeviceBufferBytes, allocate_device_buffer};
  CUstream copy_stream = nullptr;
  Event arrived;
};
Uploads& uploads = never_destroyed<Uploads>();

// `last_read` is null unless the bytes lie in locked pages.
void send_beside_kernels(char* to, const char* from, int64_t bytes, Event* last_read) {
  CUstream& stream = uploads.copy_stream;
  if (!stream) SINGA_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  for (int64_t done = 0; done < bytes; done += kDeviceBufferBytes) {
    UploadBuffer* const buffer = uploads.device_buffers.next();
    if (!buffer) return uploads.with_kernels.send(to + done, from + done, bytes - done, kStream);
    const int64_t piece = std::min(bytes - done, kDeviceBufferBytes);
    buffer->emptied.hold_up(stream);
    if (last_read) {
      SINGA_CU(cuMemcpyHtoDAsync, device_pointer(buffer->data), from + done, piece, stream);
      last_read->record(stream);
    } else {
      uploads.beside_kernels.send(buffer->data, from + done, piece, stream);
    }
    uploads.arrived.record(stream);
    uploads.arrived.hold_up(kStream);
    SINGA_CU(cuMemcpyDtoDAsync, device_pointer(to + done), device_pointer(buffer->data), piece, kStream);
    buffer->emptied.record(kStream);
  }
}

void send_upload(char* to, const void* from, int64_t bytes, bool may_read_later) {
  const char* const source = static_cast<const char*>(from);
  in_order([&] {
    if (bytes < kLeastBytesBesideKernels) return uploads.with_kernels.send(to, source, bytes, kStream);
    Event* const last_read = locked_pages::last_read_of(from, bytes);
    send_beside_kernels(to, source, bytes, last_read);
    if (last_read && !may_read_later) last_read->wait();
  });
}

}  // namespace

void upload(char* to, const void* from, int64_t bytes) { send_upload(to, from, bytes, false); }
void start_upload(char* to, const void* from, int64_t bytes) { send_upload(to, from, bytes, true); }

int64_t upload_buffer_bytes() { return device_buffer_bytes; }

void free_upload_buffers() {
  if (device_buffer_bytes == 0) return;
  in_order([] {
    for (std::deque<UploadBuffer>& buffers = uploads.device_buffers.buffers; !buffers.empty(); buffers.pop_back()) {
      buffers.back().emptied.wait();
      SINGA_CU(cuMemFree, device_pointer(buffers.back().data));
      device_buffer_bytes -= kDeviceBufferBytes;
    }
  });
}

}  // namespace singa::cuda
