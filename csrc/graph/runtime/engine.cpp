#include "graph/runtime/engine.h"

#include <unistd.h>

#include <fstream>

#include "graph/runtime/memory.h"

namespace singa {
namespace {

Engine* process_engine = nullptr;

}  // namespace

// With a stride, an input gradient is made in phases, whose pixels are not consecutive rows of the result.
bool Engine::takes_epilogue(const Task& task) const {
  if (task.op() != Op::ConvInputGrad) return true;
  const Window& window = task.operation.attributes.as<Window>();
  return window.stride[0] * window.stride[1] == 1;
}

bool Engine::runs_as_epilogue(const Program& program) const {
  return std::ranges::none_of(program, &Instruction::reduces);
}

// What the machine, or the process's control group, can give.
int64_t Engine::capacity() const {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t cap = 0; std::ifstream(path) >> cap) bytes = std::min(bytes, cap);
  }
  return bytes;
}

int64_t Engine::capacity_left() const {
  if (!uses_host_memory()) return capacity();
  static const int64_t whole = capacity();
  int64_t mapped = 0, resident = 0, of_files = 0;  // in pages
  std::ifstream("/proc/self/statm") >> mapped >> resident >> of_files;
  return whole - std::max<int64_t>(0, (resident - of_files) * sysconf(_SC_PAGE_SIZE) - memory_stats().reserved);
}

void Engine::upload(char* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }
void Engine::download(void* to, const char* from, int64_t bytes) { std::memcpy(to, from, bytes); }

Engine& engine() { return *process_engine; }

void set_engine(Engine& chosen) {
  process_engine = &chosen;
  set_memory_limit(chosen.capacity());
}

}  // namespace singa
