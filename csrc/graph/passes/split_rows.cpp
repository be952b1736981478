// Runs a chain of tasks on a few rows at a time, so that a large product never exists whole. The chain is a language
// model's output projection, its cross-entropy and their gradients, or a wide MLP in inference.
//
// It is legal when each task that reads the large values, and each that lies between two such, works row by row. A task
// may also sum over the rows, as the loss and the weight's gradient do, if no task of the chain needs that sum.
#include <map>

#include "graph/ir/program.h"
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

struct Limits {
  int64_t least_bytes;  // of a value that is worth splitting
  int64_t least_rows;   // of a chunk; each one reads the whole weight again
  int64_t chunk_bytes;
};

constexpr Limits kCostsNoTime{64 << 20, 200, 16 << 20}, kUnderPressure{4 << 20, 32, 2 << 20}, kInTests{0, 2, 1};
// A chain lies within this many tasks of its first, and is cut into no more chunks than that.
constexpr int kFarthest = 128;
constexpr int64_t kMostChunks = 32, kMostTestChunks = 3;

// A task of the chain, with one dimension of each view for the rows.
struct Link {
  Task task;
  SmallVector<int, 8> dims;  // for each input and then each output; -1 where the view has no rows
};

// Filled in by steps, because GCC 12 destroys a member of nested braces twice if a later one throws.
Task program_task(Op op, const Program& program, std::vector<Use> inputs, const Use& output, int node) {
  Task task{};
  task.operation.op = op;
  task.operation.program = program;
  task.inputs = std::move(inputs);
  task.outputs.push_back(output);
  task.node = node;
  return task;
}

class Chain {
 public:
  Chain(Graph& graph, const Batch& batch, int seed)
      : graph_(graph), batch_(batch), usage_(graph), rows_(graph.tasks[seed].outputs[0].view.sizes[0]) {
    large_bytes_ = graph.allocation_of(graph.tasks[seed].outputs[0].value).bytes.example() / 4;
    first_ = std::max(0, seed - kFarthest);
    end_ = std::min<int>(seed + kFarthest, graph.tasks.size());
    is_valid_ = usage_[graph.tasks[seed].outputs[0].value].written_once && add(seed) && close() && align_all();
  }

  bool is_valid() const { return is_valid_; }

  // Returns the position after the last chunk.
  int split(int64_t chunks, const Engine& engine) {
    // Of the tasks among the chain's, only those that it needs go first. The others would add to its peak.
    std::vector<bool> is_needed(graph_.tasks.size());
    for (int t = end_; t-- > first_;) {
      for (int other : links_.contains(t) || is_needed[t] ? before_[t] : Indices()) is_needed[other] = true;
    }
    std::vector<Task> tasks = std::exchange(graph_.tasks, {}), later;
    for (int t = 0; t < std::ssize(tasks); ++t) {
      if (!links_.contains(t))
        (t < links_.begin()->first || is_needed[t] ? graph_.tasks : later).push_back(std::move(tasks[t]));
    }
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (const auto& [t, link] : links_) emit(link, chunk, chunks, engine);
    }
    const int after = static_cast<int>(graph_.tasks.size());
    std::ranges::move(totals_, std::back_inserter(graph_.tasks));
    std::ranges::move(later, std::back_inserter(graph_.tasks));
    return after;
  }

 private:
  bool is_wide(int value) const {
    const Size bytes = graph_.allocation_of(value).bytes;
    return usage_[value].written_once && bytes.example() > large_bytes_ && bytes % rows_ == 0;
  }

  // Takes in the task, and all that make or read its wide values.
  bool add(int t) {
    if (t < first_ || t >= end_) return false;
    if (!links_.try_emplace(t, Link{graph_.tasks[t], {}}).second) return true;
    const Task& task = graph_.tasks[t];
    const bool is_product = task.op() == Op::MatMul;
    if (batch_.nodes[task.node].is_update ||
        !(is_product || task.op() == Op::Softmax || task.op() == Op::Map || task.op() == Op::Reduce))
      return false;
    std::vector<int> readers;
    for (const Use& input : task.inputs) {
      if (!is_product && is_wide(input.value) && has_rows(input) && !add(usage_[input.value].producer)) return false;
    }
    for (const Use& output : task.outputs) {
      const bool sums_rows = is_product && std::ranges::any_of(task.inputs, [&](const Use& input) {
                               return wide_.contains(input.value) && row_dim(input) == (&input == &task.inputs[0]);
                             });
      if (sums_rows || !is_wide(output.value) || !has_rows(output)) continue;
      wide_[output.value] = -1;
      usage_.readers(output.value, readers);
      if (!std::ranges::all_of(std::vector(readers), [&](int reader) { return add(reader); })) return false;
    }
    return true;
  }

  // Takes in the tasks that lie between two of the chain.
  bool close() {
    before_ = graph_.dependencies();
    for (size_t count = 0; std::exchange(count, links_.size()) != links_.size();) {
      std::vector<bool> follows(end_ - first_);
      for (int t = first_; t < end_; ++t) {
        follows[t - first_] = links_.contains(t) || std::ranges::any_of(before_[t], [&](int other) {
                                return other >= first_ && follows[other - first_];
                              });
      }
      for (int t = end_; t-- > first_;) {
        for (int other : links_.contains(t) ? before_[t] : Indices()) {
          if (other >= first_ && follows[other - first_] && !add(other)) return false;
        }
      }
    }
    return true;
  }

  // The dimensions that step through the rows of the value's memory, the innermost first, if it is seen row by row.
  std::optional<Dims> row_dims(const Use& use) const {
    const View& view = use.view;
    const Size bytes = graph_.allocation_of(use.value).bytes;
    if (bytes % (rows_ * item_size(view.dtype)) != 0) return {};
    const Size pitch = bytes / rows_ / item_size(view.dtype);
    Dims dims;
    Size covered = 1, last = view.offset;
    for (int64_t d : innermost_first(view)) {
      if (view.sizes[d] == 1) continue;
      if (view.strides[d] < pitch) {
        last += (view.sizes[d] - 1) * view.strides[d];
        continue;
      }
      if (view.strides[d] != pitch * covered) return {};
      covered *= view.sizes[d];
      dims.push_back(d);
    }
    return covered == rows_ && last < pitch ? std::optional(dims) : std::nullopt;
  }

  bool has_rows(const Use& use) const { return row_dims(use).has_value(); }
  int row_dim(const Use& use) const {
    const std::optional<Dims> dims = row_dims(use);
    return dims && dims->size() == 1 ? (*dims)[0] : -1;
  }

  bool is_made_here(const Use& use) const { return links_.contains(usage_[use.value].producer); }

  bool align_all() {
    std::map<int, int> writers;  // of allocations
    for (auto& [t, link] : links_) {
      if (!(link.task.op() == Op::MatMul ? align_product(link) : align_program(link))) return false;
      const Task& task = link.task;
      for (size_t i = 0; i < task.inputs.size(); ++i) {
        const Use& input = task.inputs[i];
        if (is_made_here(input) && (sums_.contains(input.value) || link.dims[i] < 0 || row_dim(input) != link.dims[i]))
          return false;
      }
      for (size_t o = 0; o < task.outputs.size(); ++o) {
        const Use& output = task.outputs[o];
        const Value& value = graph_.values[output.value];
        const int dim = link.dims[task.inputs.size() + o];
        if (value.base >= 0 || !graph_.allocations[value.allocation].fresh ||
            !writers.emplace(value.allocation, output.value).second)
          return false;
        if (dim < 0 || output.view.strides[dim] == 0) sums_[output.value] = -1;
        if (!sums_.contains(output.value) && row_dim(output) != dim) return false;
      }
    }
    // No chunk may overwrite what a later one reads.
    return std::ranges::all_of(links_, [&](const auto& entry) {
      return std::ranges::all_of(entry.second.task.inputs, [&](const Use& input) {
        const auto found = writers.find(graph_.values[input.value].allocation);
        return found == writers.end() || found->second == input.value;
      });
    });
  }

  bool align_product(Link& link) const {
    const Task& task = link.task;
    const Use &a = task.inputs[0], &b = task.inputs[1];
    if (a.view.rank() != 2) return false;
    const bool sums_rows = is_made_here(b) || (is_made_here(a) && row_dim(a) == 1);
    if (a.view.sizes[sums_rows] != rows_ || (sums_rows && task.inputs.size() > 2)) return false;
    link.dims = {sums_rows, sums_rows ? 0 : -1};
    if (task.inputs.size() > 2) link.dims.push_back(-1);
    link.dims.push_back(sums_rows ? -1 : 0);
    return true;
  }

  // Merges the dimensions of the rows into one, in all of its views.
  bool align_program(Link& link) const {
    Task& task = link.task;
    const auto made = std::ranges::find_if(task.inputs, [&](const Use& input) { return is_made_here(input); });
    const std::optional<Dims> dims = row_dims(made != task.inputs.end() ? *made : task.outputs[0]);
    if (!dims || (task.op() == Op::Softmax && std::ranges::count(*dims, task.inputs[0].view.rank() - 1) > 0))
      return false;
    for (std::vector<Use>* uses : {&task.inputs, &task.outputs}) {
      for (auto& [value, view] : *uses) {
        Size covered = 1;
        for (int64_t d : *dims) {
          if (view.strides[d] != view.strides[(*dims)[0]] * covered) return false;
          covered *= std::exchange(view.sizes[d], 1);
        }
        view.sizes[(*dims)[0]] = rows_;
        link.dims.push_back((*dims)[0]);
      }
    }
    return true;
  }

  // The value for one more write to an allocation. The last of them is the chain's own.
  int next_version(int value, int& latest, bool is_last) {
    if (!is_last) graph_.values.push_back({graph_.values[value].allocation});
    const int next = is_last ? value : static_cast<int>(graph_.values.size()) - 1;
    graph_.values[next].base = std::exchange(latest, next);
    return next;
  }

  void emit(const Link& link, int64_t chunk, int64_t chunks, const Engine& engine) {
    const Size start = rows_ * chunk / chunks, count = rows_ * (chunk + 1) / chunks - start;
    const bool is_last = chunk + 1 == chunks;
    Task task = link.task;
    const int* dim = link.dims.begin();
    const auto narrow = [&](Use& use) {
      const int d = *dim++;
      if (d < 0) return;
      use.view.sizes[d] = count;
      if (!wide_.contains(use.value)) use.view.offset += start * use.view.strides[d];
    };
    for (Use& input : task.inputs) {
      narrow(input);
      if (wide_.contains(input.value)) {
        input.value = wide_[input.value];
      } else if (slices_.contains(input.value)) {
        input.value = slices_[input.value];
      }
    }
    std::optional<Task> addition;
    for (size_t o = 0; o < task.outputs.size(); ++o) {
      Use& output = task.outputs[o];
      const int value = output.value;
      narrow(output);
      if (wide_.contains(value)) {
        output.value = wide_[value] = graph_.add_temporary(graph_.allocation_of(value).bytes / rows_ * count);
      } else if (!sums_.contains(value)) {
        output.value = next_version(value, slices_.try_emplace(value, -1).first->second, is_last);
      } else if (task.op() == Op::Reduce) {
        keep_partial_result(task, o, chunk, chunks);
      } else {
        const Use so_far{sums_[value], output.view};
        output.value = next_version(value, sums_[value], is_last);
        if (chunk > 0) addition = add_to(task, so_far, engine);
      }
    }
    graph_.tasks.push_back(std::move(task));
    if (addition) graph_.tasks.push_back(std::move(*addition));
  }

  // Makes the product add itself to the sum, or else returns a task that does.
  std::optional<Task> add_to(Task& product, const Use& so_far, const Engine& engine) {
    if (engine.supports(Op::AddMatMul, product.inputs[0].view.dtype)) {
      product.operation.op = Op::AddMatMul;
      return {};
    }
    const Use sum = product.outputs[0];
    product.outputs[0].value = graph_.add_temporary(graph_.allocation_of(sum.value).bytes);
    const Program program = binary_program(Formula::Add, sum.view.dtype);
    return program_task(Op::Map, program, {so_far, product.outputs[0]}, sum, product.node);
  }

  // Each chunk's result goes into a row of its own, and one more task reduces those.
  void keep_partial_result(Task& task, size_t o, int64_t chunk, int64_t chunks) {
    using Kind = Instruction::Kind;
    Use& output = task.outputs[o];
    const Use whole = output;
    Instruction& store = *std::ranges::find_if(task.operation.program, [&](const Instruction& instruction) {
      return instruction.kind == Kind::Store && instruction.index == static_cast<int>(o);
    });
    const DType dtype = output.view.dtype = store.dtype = compute_type(whole.view.dtype);
    const Size elements = graph_.allocation_of(whole.value).bytes / item_size(whole.view.dtype);
    int& latest = sums_[whole.value];
    output.value = chunk == 0 ? latest = graph_.add_temporary(elements * chunks * item_size(dtype))
                              : next_version(latest, latest, false);
    output.view.offset += elements * chunk;
    if (chunk + 1 < chunks) return;
    const uint8_t how =
        ReduceOp{store.function} == ReduceOp::Squares ? static_cast<uint8_t>(ReduceOp::Sum) : store.function;
    const Program program{{Kind::Load, dtype}, {Kind::Store, whole.view.dtype, how, 1}};
    const Use parts{latest, {dtype, {chunks, elements}, {elements, 1}}};
    const Use total{whole.value, {whole.view.dtype, {chunks, elements}, {0, 1}}};
    totals_.push_back(program_task(Op::Reduce, program, {parts}, total, task.node));
  }

  Graph& graph_;
  const Batch& batch_;
  const Usage usage_;
  const Size rows_;
  int64_t large_bytes_;
  int first_, end_;
  bool is_valid_;
  std::vector<Indices> before_;  // the tasks that each one depends on
  std::map<int, Link> links_;    // by position
  // The values that the chain makes, each with the one that stands for it in the latest chunk.
  std::map<int, int> wide_, slices_, sums_;
  std::vector<Task> totals_;
};

}  // namespace

void split_rows(Graph& graph, const Batch& batch, const Settings& settings, const Engine& engine, bool is_short) {
  // A GPU would lose time to the smaller products.
  if (!is_short && !settings.any_size && !engine.uses_host_memory()) return;
  const Limits& limits = settings.any_size ? kInTests : is_short ? kUnderPressure : kCostsNoTime;
  // Each attempt reads the whole graph. In training, every layer's product fails alike.
  constexpr int kMostFailures = 8;
  std::map<std::pair<int64_t, int64_t>, int> failures;  // by shape
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    if (graph.tasks[t].op() != Op::MatMul || graph.tasks[t].outputs[0].view.rank() != 2) continue;
    const Use& product = graph.tasks[t].outputs[0];
    const Size rows = product.view.sizes[0], bytes = graph.allocation_of(product.value).bytes;
    if (graph.allocation_of(product.value).live || bytes < limits.least_bytes) continue;
    const int64_t chunks = std::min({rows.example() / limits.least_rows, ceil_div(bytes.example(), limits.chunk_bytes),
                                     settings.any_size ? kMostTestChunks : kMostChunks});
    int& failed = failures[{rows.example(), bytes.example()}];
    if (chunks < 2 || failed >= kMostFailures || rows < 2 * chunks) continue;
    Chain chain(graph, batch, t);
    chain.is_valid() ? void(t = chain.split(chunks, engine) - 1) : void(++failed);
  }
}

}  // namespace singa::passes
