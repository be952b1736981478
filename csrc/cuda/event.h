// A point in a stream. Its methods need the context. One that has never been recorded has passed.
#pragma once

#include <utility>

#include "cuda/driver.h"

namespace singa::cuda {

class Event {
 public:
  Event() = default;
  Event(Event&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Event& operator=(Event&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Event() {
    if (handle_) driver.cuEventDestroy(handle_);
  }

  void record(CUstream stream) {
    if (!handle_) SINGA_CU(cuEventCreate, &handle_, CU_EVENT_DISABLE_TIMING);
    SINGA_CU(cuEventRecord, handle_, stream);
  }

  bool has_passed() const {
    const CUresult result = handle_ ? driver.cuEventQuery(handle_) : CUDA_SUCCESS;
    if (result == CUDA_ERROR_NOT_READY) return false;
    check(result, "cuEventQuery");
    return true;
  }

  // The host waits for it.
  void wait() const {
    if (handle_) SINGA_CU(cuEventSynchronize, handle_);
  }

  // The stream's later work waits for it, and the host does not.
  void hold_up(CUstream stream) const {
    if (handle_) SINGA_CU(cuStreamWaitEvent, stream, handle_, 0);
  }

 private:
  CUevent handle_ = nullptr;
};

}  // namespace singa::cuda
