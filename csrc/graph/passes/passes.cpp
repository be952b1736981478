// The passes, in the order in which they run. The other switches belong to graph/plan/ and graph/runtime/.
#include "graph/passes/passes.h"

#include <optional>

namespace singa::passes {

Verifier verifier_for(const Batch& batch) {
  std::vector<int64_t> origins;
  for (const Batch::Slot& slot : batch.slots) origins.push_back(slot.origin);
  return Verifier(example_of(recorded_graph(batch)), std::move(origins), static_cast<int>(batch.scalars.size()));
}

MemoryNeed optimize(Graph& graph, const Batch& batch, const Settings& settings, const Engine& engine,
                    const std::function<void(const char*)>& after_pass, MemoryNeed need) {
  std::optional<Verifier> verifier;
  if (settings.verify) verifier = verifier_for(batch);
  const auto run = [&](const char* name, bool wanted, const auto& pass) {
    if (!wanted) return;
    pass();
    if (verifier) verifier->check(example_of(graph), name);
    if (after_pass) after_pass(name);
  };
  const auto enabled = [&](Pass pass) { return settings.enables(pass); };
  const auto drop_dead_code = [&] { run("dead_code", enabled(Pass::DeadCode), [&] { remove_dead_code(graph); }); };
  // The other schedules show the program's own work, in its order or in SINGA's.
  const bool saves_memory = settings.schedule == Schedule::Memory;
  const bool fuses = enabled(Pass::Fusion);
  size_t deferrable = 0;

  run("recorded", true, [] {});
  run("dead_stores", enabled(Pass::DeadCode), [&] { remove_dead_stores(graph, batch); });
  run("slice_sums", enabled(Pass::SliceSums), [&] { add_slices_alone(graph, batch); });
  drop_dead_code();
  run("common_subexpressions", enabled(Pass::CommonSubexpressions), [&] { share_common_subexpressions(graph, batch); });
  run("sink_carried", batch.carried > 0, [&] { sink_carried(graph, batch); });
  run("detach_deferrable", saves_memory && enabled(Pass::Defer),
      [&] { deferrable = detach_deferrable(graph, batch, settings); });
  if (deferrable > 0) {
    // As a guard, the comparison has the question asked again once the batch has grown.
    const Size bytes = room_for_backward(graph, deferrable);
    need.for_backward = bytes.example();
    static_cast<void>(bytes > batch.room);
  }
  if (verifier) verifier->expect_layouts();
  run("layout", true, [&] { choose_layouts(graph, enabled(Pass::Layout), batch.carried > 0); });
  run("forbid_winograd", !enabled(Pass::Winograd), [&] { forbid_winograd(graph); });
  run("defer", deferrable > 0, [&] { defer_last(graph, deferrable, batch, settings, engine, need.is_short); });
  run("recompute", deferrable == 0 && saves_memory && enabled(Pass::Recompute),
      [&] { recompute_across_peaks(graph, settings, engine, need.is_short); });
  run("copies", enabled(Pass::Copies), [&] { forward_copies(graph, engine); });
  run("quantized", enabled(Pass::Quantized), [&] { read_quantized_weights(graph, engine); });
  drop_dead_code();
  run("fusion", fuses, [&] { inline_producers(graph, enabled(Pass::GatherScatter)); });
  run("merge", fuses && enabled(Pass::Merge), [&] { merge_programs(graph, engine); });
  if (fuses) drop_dead_code();  // for the stores that only the other half of a merged task read
  run("split_rows", saves_memory && enabled(Pass::SplitRows),
      [&] { split_rows(graph, batch, settings, engine, need.is_short); });
  run("epilogue", fuses && enabled(Pass::Epilogue), [&] { attach_epilogues(graph, engine); });
  run("narrow_results", fuses && enabled(Pass::Epilogue) && engine.is_bound_by_traffic(),
      [&] { narrow_results(graph, engine); });
  run("pad_rows", enabled(Pass::Layout) && engine.row_alignment() > 1, [&] { pad_rows(graph, settings, engine); });
  run("schedule", settings.schedule == Schedule::Bfs, [&] { order_breadth_first(graph); });
  run("schedule", saves_memory, [&] { order_for_memory(graph); });
  const bool communicates =
      std::ranges::any_of(graph.tasks, [](const Task& task) { return task.op() == Op::Collective; });
  run("postpone_what_waits", communicates && saves_memory, [&] { postpone_what_waits(graph); });
  run("budget", need.is_short, [&] { need.room = fit_memory(graph, batch, engine, need.room); });
  if (need.is_short) drop_dead_code();
  run("insert_waits", communicates, [&] { insert_waits(graph); });
  return need;
}

}  // namespace singa::passes
