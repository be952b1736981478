#include "cpu/kernels/elementwise/prefetcher.h"
#include "cpu/kernels/streaming.h"

namespace singa::cpu::SINGA_ISA {

Kernel map_kernel(const Task& task, const InputAliases& aliases) {
  Tiling tiling(task, tile_elements(task));
  CompiledProgram program(task, aliases, tiling.strides, tiling.tile_rows * tiling.tile_columns);
  Prefetcher prefetcher(task, tiling, program);
  // A long program repays a thread with fewer elements.
  constexpr int64_t kInstructionsPerUnit = 4;
  const int64_t work = tiling.elements * std::max<int64_t>(1, std::ssize(program.varying) / kInstructionsPerUnit);
  return [work, tiling = std::move(tiling), program = std::move(program),
          prefetcher = std::move(prefetcher)](const Arguments& arguments) {
    const int threads = threads_for(work, arguments.threads);
    const Workspace workspace(program.workspace_bytes(), threads);
    share_range(tiling.tile_count, jobs_for(work, threads), threads, [&](int64_t begin, int64_t end, int part) {
      Machine machine(program, arguments, workspace[part]);
      prefetcher.run(machine, arguments.inputs, {tiling, begin}, end - begin, [](const TileCursor&) {});
      if (program.streams) end_streaming();
    });
  };
}

}  // namespace singa::cpu::SINGA_ISA
