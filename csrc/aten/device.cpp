// PyTorch's device guard and hooks. Every stream stands for the one buffer, which keeps the program's order.
#include "aten/device.h"

#include <ATen/Parallel.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/graph_task.h>

#include <chrono>

#include "aten/errors.h"
#include "aten/generator.h"
#include "aten/pinned.h"
#include "aten/profiler.h"
#include "aten/storage.h"
#include "graph/runtime/buffer.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

using Clock = std::chrono::steady_clock;

Interpreter python;
thread_local c10::StreamId current_stream = 0;

c10::Stream stream(c10::Device device, c10::StreamId id) {
  check_device_index(device.index());
  return c10::Stream(c10::Stream::UNSAFE, the_device, id);
}

// Nothing runs by itself, so a loop that polls would wait for ever unless asking ran the work.
bool finish() {
  buffer::synchronize("synchronize");
  return true;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return the_device.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return the_device; }
  void setDevice(c10::Device device) const override { check_device_index(device.index()); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceCapability getDeviceCapability(c10::Device) const override { return {}; }

  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return the_device;
  }

  c10::Stream getStream(c10::Device device) const override { return stream(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_stream, next.id()));
  }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream(device, ++last);
  }

  bool queryStream(const c10::Stream&) const override { return finish(); }
  void synchronizeStream(const c10::Stream&) const override { finish(); }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    check_device_index(index);
    finish();
  }

  // An event is the time at which it was recorded. One that measures time runs the work before it.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag flag) const override {
    constexpr int kTiming = 1;  // the flag's value, whose name differs between releases of torch
    if (static_cast<int>(flag) & kTiming) buffer::synchronize("timing_event");
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return finish(); }
  void synchronizeEvent(void*) const override { finish(); }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK_VALUE(start && end, "Both events must be recorded before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(*static_cast<Clock::time_point*>(end) -
                                                     *static_cast<Clock::time_point*>(start))
        .count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index == the_device.index(); }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return the_device.index(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { check_device_index(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    setCurrentDevice(index);
    return the_device.index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  c10::Device getDeviceFromPtr(void*) const override { return the_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    check_device_index(index);
    return default_generator();
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    check_device_index(index);
    return make_generator();
  }
};

Phase phase() {
  if (torch::autograd::get_current_graph_task_id() >= 0) return Phase::Backward;
  return c10::GradMode::is_enabled() ? Phase::Forward : Phase::WithoutGrad;
}

void profile(const std::string& name, const std::function<void()>& run) {
  at::RecordFunction scope(at::RecordScope::FUNCTION);
  if (scope.isActive()) scope.before(name);
  run();
  report_memory(nullptr, 0);
}

}  // namespace

const Interpreter& interpreter() { return python; }

void register_device(Engine& engine, const Interpreter& given) {
  python = given;
  set_engine(engine);
  buffer::connect(
      {at::get_num_threads, raise, given.without_gil, given.handle_signals, phase, at::hasCallbacks, profile});
  c10::SetAllocator(the_device.type(), allocator());
  c10::impl::registerDeviceGuard(the_device.type(), &never_destroyed<Guard>());
  at::RegisterPrivateUse1HooksInterface(&never_destroyed<Hooks>());
  register_pinned_allocator();
  register_profiler();
}

}  // namespace singa::aten
