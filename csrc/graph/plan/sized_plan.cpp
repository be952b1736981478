#include "graph/plan/sized_plan.h"

#include "graph/passes/passes.h"

namespace singa {
namespace {

// A plan's size follows its key's. An op has about 37 words.
constexpr int64_t kBytesPerKeyWord = 40;

void for_each_size(auto& task, const auto& visit) {
  for (auto* uses : {&task.inputs, &task.outputs}) {
    for (auto& [value, view] : *uses) {
      visit(view.offset);
      for (auto& size : view.sizes) visit(size);
      for (auto& stride : view.strides) visit(stride);
    }
  }
}

auto& task_at(auto& graph, size_t t) {
  return t < graph.tasks.size() ? graph.tasks[t] : graph.deferred[t - graph.tasks.size()];
}

// Its operands' bytes count too, because they decide whether it works in place.
bool varies(const passes::Graph& graph, const passes::Task& task) {
  bool any = has(task.op(), kSized);
  for_each_size(task, [&](Size size) { any |= size.varies(); });
  const auto has_varying_bytes = [&](const passes::Use& use) { return graph.allocation_of(use.value).bytes.varies(); };
  return any || std::ranges::any_of(task.inputs, has_varying_bytes) ||
         std::ranges::any_of(task.outputs, has_varying_bytes);
}

}  // namespace

SizedPlan::SizedPlan(const Batch& batch, Symbols symbols, const Settings& settings, const Engine& engine)
    : sizes_(batch.sizes), sized_attributes_(batch.sized_attributes), symbols_(std::move(symbols)) {
  const SizeTrace::Scope tracing(trace_);
  std::vector<Size> sizes;
  sizes.reserve(symbols_.size());
  for (int i = 0; i < std::ssize(symbols_); ++i) {
    const int first = symbols_[i];
    sizes.push_back(first == kFixed ? Size(sizes_[i]) : first == i ? trace_.symbol(i, sizes_[i]) : sizes[first]);
  }
  passes::Graph graph = passes::recorded_graph(batch, sizes);
  passes::optimize(graph, batch, settings, engine);
  note_varying(graph);
  plan = make_plan(example_of(std::move(graph)), batch, settings, engine);
  bytes_ = (std::ssize(batch.structure) + std::ssize(sizes_)) * kBytesPerKeyWord;
  counted_ = {Cache::Plans, bytes_ + trace_.bytes() + std::ssize(varying_sizes_) * int64_t{sizeof(Size)}};
}

void SizedPlan::note_varying(const passes::Graph& graph) {
  for (int a = 0; a < std::ssize(graph.allocations); ++a) {
    if (graph.allocations[a].bytes.varies()) varying_bytes_.emplace_back(a, graph.allocations[a].bytes);
  }
  for (int t = 0; t < std::ssize(graph.tasks) + std::ssize(graph.deferred); ++t) {
    const passes::Task& task = task_at(graph, t);
    if (has_symbols() ? !varies(graph, task) : !has(task.op(), kSized)) continue;
    varying_tasks_.push_back(t);
    for_each_size(task, [&](Size size) { varying_sizes_.push_back(size); });
  }
}

bool SizedPlan::assumptions_hold(const Batch& batch) const {
  const auto scalars_are_equal = [&](const std::pair<int, int>& pair) {
    return batch.scalars[pair.first].bits() == batch.scalars[pair.second].bits();
  };
  const auto attributes_are_equal = [&](const std::pair<int, int>& pair) {
    return batch.nodes[pair.first].operation.attributes == batch.nodes[pair.second].operation.attributes;
  };
  return std::ranges::all_of(plan.graph.equal_scalars, scalars_are_equal) &&
         std::ranges::all_of(plan.graph.equal_attributes, attributes_are_equal);
}

bool SizedPlan::is_bound_to(const Batch& batch) const {
  return is_whole_ && sizes_ == batch.sizes && sized_attributes_ == batch.sized_attributes && assumptions_hold(batch);
}

bool SizedPlan::follows_symbols(const Batch& batch) const {
  if (!has_symbols()) return sizes_ == batch.sizes;
  for (size_t i = 0; i < symbols_.size(); ++i) {
    if (batch.sizes[i] != (symbols_[i] == kFixed ? sizes_[i] : batch.sizes[symbols_[i]])) return false;
  }
  return true;
}

bool SizedPlan::bind(const Batch& batch, const Settings& settings, const Engine& engine) {
  if (!has_symbols() && varying_tasks_.empty()) return false;
  if (!follows_symbols(batch) || !assumptions_hold(batch) || !trace_.evaluate(batch.sizes, terms_)) return false;
  const bool was_whole = std::exchange(is_whole_, false);
  for (const auto& [allocation, bytes] : varying_bytes_) plan.graph.allocations[allocation].bytes = bytes.value(terms_);
  const Size* next = varying_sizes_.data();
  for (int t : varying_tasks_) {
    Task& task = task_at(plan.graph, t);
    bool changed = !was_whole;
    for_each_size(task, [&](int64_t& size) {
      const int64_t value = next++->value(terms_);
      changed |= std::exchange(size, value) != value;
    });
    if (const Attributes& attributes = batch.nodes[task.node].operation.attributes;
        has(task.op(), kSized) && !(attributes == task.operation.attributes)) {
      task.operation.attributes = attributes;
      changed = true;
    }
    if (t < std::ssize(plan.steps)) prepare_step(plan, t, changed, settings, engine);
  }
  if (settings.verify) {
    Verifier verifier = passes::verifier_for(batch);
    verifier.expect_layouts();
    verifier.check(plan.graph, "resize");
  }
  lay_out(plan, settings, engine);
  sizes_ = batch.sizes;
  sized_attributes_ = batch.sized_attributes;
  is_whole_ = true;
  return true;
}

SizedPlan SizedPlan::fixed_copy() const {
  SizedPlan copy;
  copy.plan = plan;
  copy.sizes_ = sizes_;
  copy.sized_attributes_ = sized_attributes_;
  copy.bytes_ = bytes_;
  copy.counted_ = {Cache::Plans, bytes_};
  return copy;
}

}  // namespace singa
