// A loop that reads its loss before backward has every saved activation live at that flush. Such a
// block need not get its value yet: the Maps that would make it, from a private layout or from other
// values, go back into the buffer as nodes. They run when the block is read, or in the next graph,
// where it is most likely a temporary. The buffer's order protects their inputs as it does any node's.
// A GPU's windows do the same, so that a cut costs few bytes.
//
// If what they need would leave backward too little memory, the whole forward pass goes back, and only its inputs and
// its small values are kept. The next graph is then the one that the loop would have had without its read.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/recipes.h"

namespace singa::passes {
namespace {

constexpr int64_t kLeastBlockBytes = 64 << 10;
constexpr int64_t kLeastTotalBytes = 8 << 20;

bool is_deferrable(const Graph& graph, const Batch& batch, const Usage& usage, const Task& task, const Use& output) {
  const Allocation& allocation = graph.allocation_of(output.value);
  if (batch.slots[allocation.slot].wanted) return false;
  const int producer = usage[output.value].producer;
  if (usage[allocation.slot].overwritten != producer || usage[output.value].overwritten != kNever) return false;
  if (graph.values[output.value].base >= 0 || !output.view.covers(allocation.bytes)) return false;
  // A result that nothing has read yet is no saved activation, and a recipe in use would be run again and again.
  const bool read = usage[output.value].last_read >= 0;
  // A copy is no work to run again, because its readers take its source.
  if (batch.deferral == Batch::Deferral::All) return task.node >= batch.carried || !read || is_copy(task);
  return task.node < batch.carried ? !read : read && batch.deferral == Batch::Deferral::Any;
}

// Puts a repeat of all that the tasks from `cut` on need, and that can be repeated there, before them.
void repeat_before(Graph& graph, int cut, const Batch& batch, const Settings& settings) {
  const Usage usage(graph);
  const std::vector<Task> copies(graph.tasks.begin() + cut, graph.tasks.end());
  graph.tasks.resize(cut);
  const std::vector<Recipe> recipes = recipes_of(graph, graph.tasks, batch);
  const auto allocation = [&](const Use& use) { return graph.values[use.value].allocation; };
  std::vector<bool> can(recipes.size()), wanted(recipes.size());
  for (size_t a = 0; a < can.size(); ++a)
    can[a] = recipes[a].is_repeatable && graph.allocations[a].bytes.example() >= settings.least(kLeastBlockBytes);
  for (const Task& task : graph.tasks) {
    if (std::ranges::all_of(task.inputs, [&](const Use& input) { return usage[input.value].overwritten == kNever; }))
      continue;
    for (const Use& output : task.outputs) can[allocation(output)] = false;
  }
  const auto want_inputs = [&](const Task& task) {
    for (const Use& input : task.inputs) wanted[allocation(input)] = can[allocation(input)];
  };
  std::ranges::for_each(copies, want_inputs);
  for (int t = cut; t-- > 0;) {
    if (std::ranges::any_of(graph.tasks[t].outputs, [&](const Use& output) { return wanted[allocation(output)]; }))
      want_inputs(graph.tasks[t]);
  }

  std::vector<int> again(recipes.size(), -1);
  const auto append = [&](Task task) {
    for (Use& input : task.inputs) {
      if (again[allocation(input)] >= 0) input.value = again[allocation(input)];
    }
    graph.tasks.push_back(std::move(task));
  };
  for (int t = 0; t < cut; ++t) {
    for (size_t o = 0; o < graph.tasks[t].outputs.size(); ++o) {
      const int a = allocation(graph.tasks[t].outputs[o]);
      if (wanted[a]) append(repeat_writer(graph, graph.tasks[t], a, again[a]));
    }
  }
  std::ranges::for_each(copies, append);
}

}  // namespace

// The saved activations, the gradients and an optimizer's first state, and a few values as large as the largest.
Size room_for_backward(const Graph& graph, size_t deferrable) {
  constexpr int64_t kCopiesOfWeights = 2, kValuesAtOnce = 4;
  Size bytes = 0, largest = 0;
  for (const Task& copy : std::span(graph.tasks).last(deferrable)) {
    const Size each = graph.allocation_of(copy.outputs[0].value).bytes;
    bytes += each;
    if (each.example() > largest.example()) largest = each;
  }
  for (const Allocation& allocation : graph.allocations) {
    if (allocation.live && !allocation.fresh) bytes += kCopiesOfWeights * allocation.bytes;
  }
  return bytes + kValuesAtOnce * largest;
}

// Carried nodes come first in a batch. Each moves down to just before the first task that needs it.
void sink_carried(Graph& graph, const Batch& batch) {
  std::vector<bool> carried;
  for (const Task& task : graph.tasks) carried.push_back(task.node < batch.carried);
  graph.sink(carried);
}

// Makes the deferrable values temporaries, each with a copy to its block at the end. Returns how many.
size_t detach_deferrable(Graph& graph, const Batch& batch, const Settings& settings) {
  if (batch.deferral == Batch::Deferral::None) return 0;
  Size new_bytes = 0;
  for (const Allocation& allocation : graph.allocations) {
    if (allocation.live && allocation.fresh) new_bytes += allocation.bytes;
  }
  if (new_bytes < settings.least(kLeastTotalBytes)) return 0;
  const auto is_large = [&](const Allocation& allocation) {
    return allocation.live && allocation.fresh && allocation.bytes.example() >= settings.least(kLeastBlockBytes);
  };
  const Usage usage(graph);
  std::vector<Task> copies;
  int64_t total = 0;
  for (const Task& task : graph.tasks) {
    for (const Use& output : task.outputs) {
      if (!is_large(graph.allocation_of(output.value)) || !is_deferrable(graph, batch, usage, task, output)) continue;
      copies.push_back(copy_task(output, output, task.node));
      total += graph.allocation_of(output.value).bytes.example();
    }
  }
  // The second test always holds. As a guard, it has the question asked again once the batch has grown.
  if (total < settings.least(kLeastTotalBytes) && new_bytes <= 2 * new_bytes.example()) return 0;
  for (Task& copy : copies) {
    const int value = copy.inputs[0].value;
    copy.outputs[0].value = graph.add_temporary(graph.allocation_of(value).bytes);
    std::swap(graph.values[value].allocation, graph.values[copy.outputs[0].value].allocation);
    graph.tasks.push_back(std::move(copy));
  }
  return copies.size();
}

// Takes those copies, and what is recomputed for them, out of the graph.
void defer_last(Graph& graph, size_t count, const Batch& batch, const Settings& settings, const Engine& engine,
                bool is_short) {
  const int cut = static_cast<int>(graph.tasks.size() - count);
  if (settings.enables(Pass::Recompute))
    is_short ? repeat_before(graph, cut, batch, settings) : recompute_across(graph, cut, settings, engine);
  const Usage usage(graph);
  for (Task& task : std::span(graph.tasks).subspan(cut)) {
    const auto made_now = [&](const Use& input) { return usage[input.value].producer < cut; };
    // A value that is stored just as its block has it may as well be stored there.
    if (is_copy(task) && task.inputs[0].view == task.outputs[0].view && made_now(task.inputs[0])) {
      Value& source = graph.values[task.inputs[0].value];
      const Allocation& from = graph.allocations[source.allocation];
      const Allocation& to = graph.allocation_of(task.outputs[0].value);
      if (usage[task.inputs[0].value].written_once && !from.live && to.live && from.bytes == to.bytes) {
        source.allocation = graph.values[task.outputs[0].value].allocation;
        continue;
      }
    }
    graph.deferred.push_back(std::move(task));
  }
  graph.tasks.resize(cut);
  for (const Task& task : graph.deferred) {
    for (const Use& input : task.inputs) {
      if (usage[input.value].producer < cut) graph.allocations[graph.values[input.value].allocation].live = true;
    }
  }
}

}  // namespace singa::passes
