// A CUDA driver without a GPU, for SINGA_ENGINE=interpreter. It runs each kernel when it is launched: ours from their
// own source (see grid.h), and Triton's through a callback. Device memory is closed to the host in between, and calls
// that the real driver would refuse are refused. It has as many GPUs as CUDA_VISIBLE_DEVICES names, or one.
// A compiled Triton kernel loads, and does nothing. See log.h for a mode in which nothing runs at all.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "cuda/emulator/grid.h"
#include "cuda/emulator/log.h"
#include "graph/support/never_destroyed.h"

#pragma GCC visibility push(default)
#include <cuda.h>
// Returns whether the kernel of this number ran.
extern "C" {
bool (*singa_interpret)(int number, const uint32_t* grid, const char* parameters, size_t bytes) = nullptr;
// For tests of the tuner, whose operands are then CPU tensors.
bool singa_takes_host_addresses = false;
}
#pragma GCC visibility pop

struct CUmod_st {
  bool own;
  int interpreted;  // or -1
};

struct CUfunc_st {
  int interpreted;
  singa::cuda::emulator::HostKernel own;
  unsigned shared_bytes = 48 << 10;
};

struct CUgraphNode_st {
  CUDA_KERNEL_NODE_PARAMS shape;
  std::string parameters;
  size_t position = 0;
};

struct CUgraph_st {
  std::list<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  std::vector<CUgraphNode_st> nodes;
};

namespace {

using singa::cuda::emulator::Call;
using singa::cuda::emulator::logged;

// Those of an H100.
constexpr int kMultiprocessors = 132, kSharedBytes = 227 << 10;
constexpr size_t kModelledBytes = size_t{80} << 30, kGranularity = 2 << 20;
constexpr std::string_view kInterpreted = "interpreted ";  // how an image that is a kernel's number starts

auto& segments = singa::never_destroyed<std::map<CUdeviceptr, size_t>>();
thread_local int contexts = 0;

struct OpenMemory {
  OpenMemory() { protect(PROT_READ | PROT_WRITE); }
  ~OpenMemory() { protect(PROT_NONE); }

  static void protect(int access) {
    for (const auto& [start, bytes] : segments) mprotect(reinterpret_cast<void*>(start), bytes, access);
  }
};

// The bytes may span several segments.
bool is_on_device(CUdeviceptr start, size_t bytes) {
  if (singa_takes_host_addresses) return true;
  for (const CUdeviceptr end = start + bytes; start < end;) {
    const auto after = segments.upper_bound(start);
    if (after == segments.begin() || start >= std::prev(after)->first + std::prev(after)->second) return false;
    start = std::prev(after)->first + std::prev(after)->second;
  }
  return true;
}

CUresult copy(Call::Kind kind, void* to, const void* from, size_t bytes, CUstream stream) {
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT;
  if ((kind != Call::Download && !is_on_device(reinterpret_cast<CUdeviceptr>(to), bytes)) ||
      (kind != Call::Upload && !is_on_device(reinterpret_cast<CUdeviceptr>(from), bytes)))
    return CUDA_ERROR_INVALID_VALUE;
  if (logged(kind, stream, bytes)) {
    if (kind == Call::Download) std::memset(to, 0, bytes);
    return CUDA_SUCCESS;
  }
  const OpenMemory open;
  std::memcpy(to, from, bytes);
  return CUDA_SUCCESS;
}

CUresult note(Call::Kind kind, CUstream stream, CUevent event = nullptr) {
  logged(kind, stream, reinterpret_cast<int64_t>(event));
  return contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

void* closed_memory(void* at, size_t bytes) {
  return mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

template <class Handle>
Handle new_handle() {
  static uintptr_t last = 0;
  return reinterpret_cast<Handle>(++last);
}

CUgraphNode_st node_of(const CUDA_KERNEL_NODE_PARAMS& shape) {
  return {shape, {static_cast<const char*>(shape.extra[1]), *static_cast<const size_t*>(shape.extra[3])}};
}

CUresult run(const CUgraphNode_st& node) {
  const CUDA_KERNEL_NODE_PARAMS& n = node.shape;
  const std::array grid{n.gridDimX, n.gridDimY, n.gridDimZ};
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT;
  if (std::ranges::min(grid) == 0 || grid[0] >> 31 || (grid[1] | grid[2]) >> 16 || n.blockDimX > 1024 ||
      n.sharedMemBytes > n.func->shared_bytes || node.parameters.size() > 4096)
    return CUDA_ERROR_INVALID_VALUE;
  if (singa_logs_only) return CUDA_SUCCESS;
  const OpenMemory open;
  bool ran = true;
  if (n.func->own) {
    singa::cuda::emulator::run_grid(n.func->own, grid[0], n.blockDimX, n.sharedMemBytes, node.parameters.data());
  } else if (n.func->interpreted >= 0) {
    // On a thread of its own, where no signal's handler and none of the caller's Python modes get in the way.
    std::thread([&] {
      ran = singa_interpret(n.func->interpreted, grid.data(), node.parameters.data(), node.parameters.size());
    }).join();
  }
  return ran ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

template <class T, class Value>
CUresult give(T* to, Value value) {
  *to = value;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the emulated driver refused it"); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::strncpy(name, "emulated GPU", size);
  return CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
  return give(bytes, singa_logs_only ? kModelledBytes : sysconf(_SC_PHYS_PAGES) * getpagesize());
}

CUresult cuDeviceGetCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return give(count, 1 + std::ranges::count(std::string_view(visible ? visible : ""), ','));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? 9
                     : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT              ? kMultiprocessors
                     : which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? kSharedBytes
                                                                                      : 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return give(context, reinterpret_cast<CUcontext>(&segments));
}
CUresult cuCtxPushCurrent(CUcontext) {
  ++contexts;
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) { return contexts-- > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) {
  void* const mapping = closed_memory(nullptr, bytes);
  if (mapping == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  segments[*start = reinterpret_cast<CUdeviceptr>(mapping)] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
  const auto segment = segments.extract(start);
  return segment && !munmap(reinterpret_cast<void*>(start), segment.mapped()) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  void* const mapping = closed_memory(nullptr, bytes);
  return mapping == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : give(start, reinterpret_cast<CUdeviceptr>(mapping));
}

// A handle is its size.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  size_t room;
  cuDeviceTotalMem(&room, 0);
  size_t needed = bytes;
  for (const auto& [start, taken] : segments) needed += taken;
  return bytes % kGranularity ? CUDA_ERROR_INVALID_VALUE
         : needed > room      ? CUDA_ERROR_OUT_OF_MEMORY
                              : give(handle, bytes);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  return bytes == handle && !segments.contains(start) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc*, size_t) {
  return give(&segments[start], bytes);
}
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  if (!segments.erase(start)) return CUDA_ERROR_INVALID_VALUE;
  return closed_memory(reinterpret_cast<void*>(start), bytes) == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** data, size_t bytes, unsigned) {
  return posix_memalign(data, getpagesize(), bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* data) {
  std::free(data);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy(Call::Upload, reinterpret_cast<void*>(to), from, bytes, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(Call::Copy, reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes, stream);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return copy(Call::Download, to, reinterpret_cast<void*>(from), bytes, nullptr);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, new_handle<CUstream>()); }
CUresult cuStreamSynchronize(CUstream stream) { return note(Call::WaitForStream, stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) { return note(Call::HoldUpStream, stream, event); }
CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new_handle<CUevent>()); }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return note(Call::RecordEvent, stream, event); }
CUresult cuEventSynchronize(CUevent event) { return note(Call::WaitForEvent, nullptr, event); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::string_view text = static_cast<const char*>(image);
  if (text.starts_with(kInterpreted)) return give(module, new CUmod_st{false, std::atoi(&text[kInterpreted.size()])});
  return give(module, new CUmod_st{!text.starts_with("\177ELF"), -1});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (!module->own) return give(function, new CUfunc_st{module->interpreted, nullptr});
  static auto& own = singa::never_destroyed<std::map<std::string, CUfunc_st>>();
  Dl_info self;
  dladdr(&singa_interpret, &self);
  void* const kernel = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  const CUfunc_st found{-1, reinterpret_cast<singa::cuda::emulator::HostKernel>(kernel)};
  return give(function, &own.try_emplace(name, found).first->second);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int bytes) {
  return bytes > kSharedBytes ? CUDA_ERROR_INVALID_VALUE : give(&function->shared_bytes, bytes);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                        unsigned shared_bytes, CUstream stream, void**, void** extra) {
  logged(Call::Launch, stream, 1);
  return run(node_of({function, x, y, z, threads, 1, 1, shared_bytes, nullptr, extra, nullptr, nullptr}));
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return give(graph, new CUgraph_st); }
CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  return CUDA_SUCCESS;
}

// Only chains.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* shape) {
  if (graph->nodes.empty() ? count != 0 : count != 1 || *after != &graph->nodes.back()) return CUDA_ERROR_INVALID_VALUE;
  graph->nodes.push_back(node_of(*shape));
  graph->nodes.back().position = graph->nodes.size() - 1;
  return give(node, &graph->nodes.back());
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  logged(Call::BuildGraph, nullptr, graph->nodes.size());
  return give(executable, new CUgraphExec_st{{graph->nodes.begin(), graph->nodes.end()}});
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* shape) {
  logged(Call::UpdateGraph, nullptr, 1);
  return give(&executable->nodes[node->position], node_of(*shape));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  logged(Call::LaunchGraph, stream, executable->nodes.size());
  for (const CUgraphNode_st& node : executable->nodes) {
    if (const CUresult result = run(node)) return result;
  }
  return CUDA_SUCCESS;
}
