#include "cuda/context.h"

#include <unistd.h>

#include <map>
#include <mutex>
#include <utility>

#include "cuda/driver.h"
#include "graph/support/error.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {
namespace {

// A block gets more shared memory than this only on request.
constexpr int kDefaultSharedBytes = 48 << 10;

struct State {
  std::vector<Gpu> gpus;
  pid_t process = 0;
  int chosen = 0;
  std::mutex mutex;
  CUcontext context = nullptr;
  std::string own_image;
  CUmodule own_module = nullptr;
  std::map<CUfunction, int> shared_bytes;  // the most that each has been allowed
};

State& state = never_destroyed<State>();
thread_local bool has_context = false;

CUdevice device_at(int index) {
  CUdevice device;
  SINGA_CU(cuDeviceGet, &device, index);
  return device;
}

Gpu describe(CUdevice device) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value;
    SINGA_CU(cuDeviceGetAttribute, &value, which, device);
    return value;
  };
  char name[256];
  size_t bytes;
  SINGA_CU(cuDeviceGetName, name, sizeof name, device);
  SINGA_CU(cuDeviceTotalMem, &bytes, device);
  return {name,
          10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN), static_cast<int64_t>(bytes)};
}

Function function_in(CUmodule module, const char* name, int shared_bytes) {
  CUfunction found;
  SINGA_CU(cuModuleGetFunction, &found, module, name);
  // Some of the default may be taken by the kernel's static share.
  if (int& allowed = state.shared_bytes[found]; shared_bytes > std::max(allowed, kDefaultSharedBytes / 2)) {
    SINGA_CU(cuFuncSetAttribute, found, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
    allowed = shared_bytes;
  }
  return {found, shared_bytes};
}

}  // namespace

const std::vector<Gpu>& find_gpus(const std::string& library) {
  load_driver(library);
  int count;
  SINGA_CU(cuDeviceGetCount, &count);
  if (count == 0) throw Error(Error::Kind::Runtime, "the NVIDIA driver sees no GPU");
  state.process = getpid();
  state.gpus.clear();
  for (int index = 0; index < count; ++index) state.gpus.push_back(describe(device_at(index)));
  return state.gpus;
}

const std::vector<Gpu>& gpus() { return state.gpus; }

// Memory may have been pinned by now, which any context can use.
void choose_gpu(int index) {
  without_gil([&] {
    const std::lock_guard lock(state.mutex);
    if (std::exchange(state.chosen, index) != index) state.context = nullptr;
  });
}

int chosen_index() { return state.chosen; }
const Gpu& chosen_gpu() { return state.gpus[state.chosen]; }
int multiprocessors() { return chosen_gpu().multiprocessors; }

void with_context(const std::function<void()>& body) {
  if (has_context) return body();
  if (getpid() != state.process)
    throw Error(Error::Kind::Runtime, "a forked process cannot use the GPU; use multiprocessing's 'spawn' method");
  without_gil([&] {
    const std::lock_guard lock(state.mutex);
    if (!state.context) SINGA_CU(cuDevicePrimaryCtxRetain, &state.context, device_at(state.chosen));
    SINGA_CU(cuCtxPushCurrent, state.context);
    CUcontext popped;
    try {
      has_context = true;
      body();
      has_context = false;
    } catch (...) {
      has_context = false;
      driver.cuCtxPopCurrent(&popped);  // the first error is the one to report
      throw;
    }
    SINGA_CU(cuCtxPopCurrent, &popped);
  });
}

void set_own_kernels(std::string image) { state.own_image = std::move(image); }

Function function(const char* name, int shared_bytes) {
  Function found;
  with_context([&] {
    if (!state.own_module) SINGA_CU(cuModuleLoadData, &state.own_module, state.own_image.c_str());
    found = function_in(state.own_module, name, shared_bytes);
  });
  return found;
}

Function load_function(const std::string& image, const std::string& name, int shared_bytes) {
  Function found;
  with_context([&] {
    CUmodule module;
    SINGA_CU(cuModuleLoadData, &module, image.c_str());
    found = function_in(module, name.c_str(), shared_bytes);
  });
  return found;
}

}  // namespace singa::cuda
