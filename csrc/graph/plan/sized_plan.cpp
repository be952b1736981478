#include "graph/plan/sized_plan.h"

#include "graph/passes/passes.h"

namespace singa {
namespace {

// A plan's size follows its key's. An op has about 37 words.
constexpr int64_t kBytesPerKeyWord = 40;
// The passes leave this share of the memory free, for the pages that are partly used, and for what they do not model.
constexpr int64_t kMarginShare = 40;
// A plan that recomputes is made again once it leaves this share of its room unused.
constexpr int64_t kIdleShare = 8;
constexpr int kMostAttempts = 3;

bool may_recompute(const Settings& settings) {
  return settings.schedule == Schedule::Memory && settings.enables(Pass::Recompute) && !settings.least_memory;
}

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
  make(batch, settings, engine, {.is_short = settings.least_memory});
  if (!may_recompute(settings) || (fits(batch, engine) && need_.for_backward <= batch.room)) return;
  planned_room_ = batch.room;
  const int64_t held = memory_stats().allocated;
  int64_t room = batch.room - (held + batch.room) / kMarginShare;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    make(batch, settings, engine, {.is_short = true, .room = room});
    if (fits(batch, engine)) return;
    if (need_.room > room) break;
    room -= rise_->without - batch.room;
  }
  const int64_t needed = std::max(need_.room, rise_->without);
  plan.shortage = describe_shortage(plan, batch, needed + (held + needed) / (kMarginShare - 1));
}

bool SizedPlan::fits(const Batch& batch, const Engine& engine) {
  // Only a plan that could come near the room is worth counting. Scratch memory is a few times its step's operands.
  constexpr int64_t kScratchFactor = 4, kScratchPerThread = 8 << 20;
  plan.skips_arena = false;
  if (kScratchFactor * plan.total_bytes + batch.threads * kScratchPerThread <= batch.room) return true;
  if (!rise_ || rise_threads_ != batch.threads) rise_ = rise_of(plan, engine, batch.threads);
  rise_threads_ = batch.threads;
  plan.skips_arena = rise_->with_arena > batch.room;
  return !plan.skips_arena || rise_->without <= batch.room;
}

bool SizedPlan::suits_room(const Batch& batch, const Settings& settings, const Engine& engine) {
  if (plan.lacks_scratch) {
    lay_out(plan, settings, engine);
    rise_.reset();
  }
  const bool has_room = fits(batch, engine);
  if (!may_recompute(settings)) return true;
  if (!need_.is_short) return has_room && need_.for_backward <= batch.room;
  const int64_t slack = std::abs(batch.room) / kIdleShare;
  if (!has_room) return !plan.shortage.empty() && planned_room_ == batch.room;
  return plan.shortage.empty() && (batch.room <= planned_room_ + slack || need_.for_backward > batch.room);
}

void SizedPlan::make(const Batch& batch, const Settings& settings, const Engine& engine, passes::MemoryNeed need) {
  trace_ = {};
  varying_bytes_.clear();
  varying_tasks_.clear();
  varying_sizes_.clear();
  rise_.reset();
  const SizeTrace::Scope tracing(trace_);
  std::vector<Size> sizes;
  sizes.reserve(symbols_.size());
  for (int i = 0; i < std::ssize(symbols_); ++i) {
    const int first = symbols_[i];
    sizes.push_back(first == kFixed ? Size(sizes_[i]) : first == i ? trace_.symbol(i, sizes_[i]) : sizes[first]);
  }
  passes::Graph graph = passes::recorded_graph(batch, sizes);
  need_ = passes::optimize(graph, batch, settings, engine, {}, need);
  note_varying(graph);
  plan = make_plan(example_of(std::move(graph)), batch, settings, engine);
  bytes_ = (std::ssize(batch.structure) + std::ssize(sizes_)) * kBytesPerKeyWord;
  counted_ = {Cache::Plans, bytes_ + trace_.bytes() + std::ssize(varying_sizes_) * int64_t{sizeof(Size)}};
}

void SizedPlan::note_varying(passes::Graph& graph) {
  for (int a = 0; a < std::ssize(graph.allocations); ++a) {
    if (graph.allocations[a].bytes.varies()) varying_bytes_.emplace_back(a, graph.allocations[a].bytes);
  }
  for (int t = 0; t < std::ssize(graph.tasks) + std::ssize(graph.deferred); ++t) {
    passes::Task& task = task_at(graph, t);
    if (has_symbols() ? !varies(graph, task) : !has(task.op(), kSized)) continue;
    varying_tasks_.push_back(t);
    task.sizes_vary = has_symbols();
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
  const auto is_zero = [&](int scalar) { return batch.scalars[scalar].bits() == 0; };
  return std::ranges::all_of(plan.graph.equal_scalars, scalars_are_equal) &&
         std::ranges::all_of(plan.graph.zero_scalars, is_zero) &&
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
  rise_.reset();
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
  copy.need_ = need_;
  copy.planned_room_ = planned_room_;
  copy.bytes_ = bytes_;
  copy.counted_ = {Cache::Plans, bytes_};
  return copy;
}

}  // namespace singa
