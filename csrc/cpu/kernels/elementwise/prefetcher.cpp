#include "cpu/kernels/elementwise/prefetcher.h"

namespace singa::cpu::SINGA_ISA {

Prefetcher::Prefetcher(const Task& task, const Tiling& tiling, const CompiledProgram& program) {
  using Kind = Instruction::Kind;
  if (tiling.elements * int64_t{sizeof(float)} <= cache_budget_bytes()) return;
  // Memory's latency is longer than a short program takes for a tile.
  constexpr int64_t kElementsAhead = 2048, kMostTilesAhead = 4;
  tiles_ahead_ = std::min(kMostTilesAhead, ceil_div(kElementsAhead, program.capacity));
  std::vector<Stream> contiguous;
  std::vector<int> loops;  // the varying steps that run prefetches
  for (size_t v = 0; v < program.varying.size(); ++v) {
    const CompiledProgram::Step& step = program.steps[program.varying[v]];
    if (step.kind == Kind::Apply && step.dtype == DType::F32) loops.push_back(v);
    if (step.kind != Kind::Load && (step.kind != Kind::Store || step.store == stream_tile)) continue;
    const View& view = (step.kind == Kind::Load ? task.inputs : task.outputs)[step.index].view;
    const auto [down, across] = step.strides;
    if (view.distinct_bytes() <= cache_budget_bytes() || across == 0 || (across != 1 && down != 1)) continue;
    const int64_t item = item_size(step.dtype);
    const int64_t rows = tiling.tile_rows;
    const int64_t columns = tiling.tile_columns;
    if (across != 1) {
      at_once_.push_back({step.operand, columns, across * item, rows * item});
    } else if (rows > 1 && down != columns) {
      at_once_.push_back({step.operand, down == 0 ? 1 : rows, down * item, columns * item});
    } else {
      contiguous.push_back({step.operand, 1, 0, rows * columns * item});
    }
  }

  if (loops.size() <= (program.streams ? 0 : 1) && task.op() == Op::Map) return;  // one loop touches memory throughout
  const int64_t prefetches = 2 * std::ssize(loops);
  const int64_t lines = ceil_div(program.capacity, kLineFloats);
  for (; std::ssize(contiguous) > prefetches; contiguous.pop_back()) at_once_.push_back(contiguous.back());
  if (contiguous.empty()) return;
  shares_.resize(program.varying.size());
  const int64_t count = std::ssize(contiguous);
  for (int64_t e = 0; e < prefetches; ++e) {
    const Stream& stream = contiguous[e % count];
    const int64_t bytes = ceil_div(stream.length, ceil_div(prefetches - e % count, count));
    shares_[loops[e / 2]][e % 2] = {stream.operand, e / count * bytes, std::min(kLineBytes, ceil_div(bytes, lines))};
  }
}

void Prefetcher::prepare(char* const* operands, const Tile& next, Prefetches* prefetches) const {
  for (const std::array<Share, 2>& pair : shares_) {
    for (int i = 0; i < 2; ++i)
      (*prefetches)[i] = {operands[pair[i].operand] + next.offsets[pair[i].operand] + pair[i].offset, pair[i].pace};
    ++prefetches;
  }
  for (const Stream& stream : at_once_) {
    const char* memory = operands[stream.operand] + next.offsets[stream.operand];
    for (int64_t run = 0; run < stream.runs; ++run, memory += stream.stride) {
      for (int64_t i = 0; i < stream.length; i += kLineBytes) prefetch_far(memory + i);
    }
  }
}

}  // namespace singa::cpu::SINGA_ISA
