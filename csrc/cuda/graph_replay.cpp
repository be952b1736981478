#include "cuda/graph_replay.h"

#include <algorithm>
#include <atomic>
#include <list>

#include "cuda/driver.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {
namespace {

// Starting a graph costs about what a few launches do.
constexpr size_t kFewestLaunches = 4;
// Enough for the runs of a training step with tens of thousands of kernels.
constexpr size_t kMostRuns = 512;

// A launch as the driver takes it. It points into itself and into the launch.
struct Described {
  explicit Described(Launch& launch) : size(launch.parameters.size()) {
    extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, launch.parameters.data(), CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
             CU_LAUNCH_PARAM_END};
    node.func = static_cast<CUfunction>(launch.function.handle);
    node.gridDimX = launch.grid[0];
    node.gridDimY = launch.grid[1];
    node.gridDimZ = launch.grid[2];
    node.blockDimX = launch.threads;
    node.blockDimY = node.blockDimZ = 1;
    node.sharedMemBytes = launch.function.shared_bytes;
    node.extra = extra.data();
  }
  Described(const Described&) = delete;

  size_t size;
  std::array<void*, 5> extra;
  CUDA_KERNEL_NODE_PARAMS node{};
};

void start_each(std::span<Launch> launches) {
  for (Launch& launch : launches) {
    const Described described(launch);
    const CUDA_KERNEL_NODE_PARAMS& n = described.node;
    SINGA_CU(cuLaunchKernel, n.func, n.gridDimX, n.gridDimY, n.gridDimZ, n.blockDimX, 1, 1, n.sharedMemBytes, kStream,
             nullptr, n.extra);
  }
}

struct Run {
  bool matches(std::span<const Launch> others) const {
    const auto kernel_of = [](const Launch& launch) { return launch.function.handle; };
    return std::ranges::equal(launches, others, {}, kernel_of, kernel_of);
  }

  void build() {
    SINGA_CU(cuGraphCreate, &graph, 0);
    for (Launch& launch : launches) {
      const Described described(launch);
      CUgraphNode node;
      SINGA_CU(cuGraphAddKernelNode, &node, graph, nodes.empty() ? nullptr : &nodes.back(), !nodes.empty(),
               &described.node);
      nodes.push_back(node);
    }
    SINGA_CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  }

  // A graph that has been started keeps the parameters that it had then.
  void replay(std::span<const Launch> next) {
    for (size_t i = 0; i < next.size(); ++i) {
      if (launches[i] == next[i]) continue;
      launches[i] = next[i];
      if (!executable) continue;
      const Described described(launches[i]);
      SINGA_CU(cuGraphExecKernelNodeSetParams, executable, nodes[i], &described.node);
    }
    if (!executable) build();
    SINGA_CU(cuGraphLaunch, executable, kStream);
  }

  void destroy() {
    if (executable) SINGA_CU(cuGraphExecDestroy, executable);
    if (graph) SINGA_CU(cuGraphDestroy, graph);
  }

  std::vector<Launch> launches;
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  std::vector<CUgraphNode> nodes{};
};

std::list<Run>& runs = never_destroyed<std::list<Run>>();  // the latest first
std::atomic<int64_t> started{0}, replayed{0};

}  // namespace

void start(std::span<Launch> launches) {
  started += launches.size();
  if (launches.size() < kFewestLaunches) return start_each(launches);
  if (const auto known = std::ranges::find_if(runs, [&](const Run& run) { return run.matches(launches); });
      known != runs.end()) {
    runs.splice(runs.begin(), runs, known);
    known->replay(launches);
    ++replayed;
    return;
  }
  start_each(launches);
  runs.push_front({{launches.begin(), launches.end()}});
  if (runs.size() <= kMostRuns) return;
  runs.back().destroy();
  runs.pop_back();
}

int64_t launches_started() { return started; }
int64_t graphs_replayed() { return replayed; }

}  // namespace singa::cuda
