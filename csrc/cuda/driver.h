// The CUDA driver's functions. They are looked up at run time, so the same build loads where there is no driver.
#pragma once

#include <cuda.h>

#include <string>

// cuda.h's macros turn these names into those of the current versions.
#define SINGA_DRIVER_FUNCTIONS(ROW)   \
  ROW(cuInit)                         \
  ROW(cuGetErrorString)               \
  ROW(cuDeviceGetCount)               \
  ROW(cuDeviceGet)                    \
  ROW(cuDeviceGetName)                \
  ROW(cuDeviceGetAttribute)           \
  ROW(cuDeviceTotalMem)               \
  ROW(cuDevicePrimaryCtxRetain)       \
  ROW(cuCtxPushCurrent)               \
  ROW(cuCtxPopCurrent)                \
  ROW(cuMemAlloc)                     \
  ROW(cuMemFree)                      \
  ROW(cuMemAddressReserve)            \
  ROW(cuMemCreate)                    \
  ROW(cuMemRelease)                   \
  ROW(cuMemMap)                       \
  ROW(cuMemUnmap)                     \
  ROW(cuMemSetAccess)                 \
  ROW(cuMemHostAlloc)                 \
  ROW(cuMemFreeHost)                  \
  ROW(cuMemcpyDtoDAsync)              \
  ROW(cuMemcpyHtoDAsync)              \
  ROW(cuMemcpyDtoH)                   \
  ROW(cuStreamCreate)                 \
  ROW(cuStreamWaitEvent)              \
  ROW(cuStreamSynchronize)            \
  ROW(cuEventCreate)                  \
  ROW(cuEventDestroy)                 \
  ROW(cuEventQuery)                   \
  ROW(cuEventRecord)                  \
  ROW(cuEventSynchronize)             \
  ROW(cuModuleLoadData)               \
  ROW(cuModuleGetFunction)            \
  ROW(cuFuncSetAttribute)             \
  ROW(cuLaunchKernel)                 \
  ROW(cuGraphCreate)                  \
  ROW(cuGraphAddKernelNode)           \
  ROW(cuGraphInstantiateWithFlags)    \
  ROW(cuGraphExecKernelNodeSetParams) \
  ROW(cuGraphLaunch)                  \
  ROW(cuGraphExecDestroy)             \
  ROW(cuGraphDestroy)

// Calls one, and throws an Error that names it if it fails.
#define SINGA_CU(name, ...) ::singa::cuda::check(::singa::cuda::driver.name(__VA_ARGS__), #name)

namespace singa::cuda {

struct Driver {
#define SINGA_POINTER(name) decltype(&::name) name = nullptr;
  SINGA_DRIVER_FUNCTIONS(SINGA_POINTER)
#undef SINGA_POINTER
};

inline Driver driver;

// PyTorch's default stream, so that its kernels and ours need no events between them.
constexpr CUstream kStream = nullptr;

void load_driver(const std::string& library);
void check(CUresult result, const char* name);

inline CUdeviceptr device_pointer(const char* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace singa::cuda
