#include "graph/plan/plan_family.h"

#include <map>
#include <numeric>

#include "graph/support/hash.h"

namespace singa {
namespace {

// Plans differ by the facts that the passes relied on, such as that an extent is one. A program meets few of those.
constexpr size_t kMostResizable = 6;
// Sizes that come again within this many bindings get a plan of their own, while the cache has room.
constexpr size_t kMostRemembered = 128;

// Splits the symbols, so that the sizes follow them too.
void split(Symbols& symbols, std::span<const int64_t> first_sizes, std::span<const int64_t> sizes) {
  std::map<std::array<int64_t, 3>, int> firsts;
  for (int i = 0; i < std::ssize(symbols); ++i) {
    if (symbols[i] == kFixed && sizes[i] == first_sizes[i]) continue;
    symbols[i] = firsts.try_emplace({symbols[i], first_sizes[i], sizes[i]}, i).first->second;
  }
}

}  // namespace

PlanFamily::Found PlanFamily::find(const Batch& batch, const Settings& settings, const Engine& engine, Advice advice) {
  const auto first_that = [&](const auto& serves) {
    const auto found = std::find_if(plans_.begin(), plans_.end(), serves);
    if (found != plans_.end()) plans_.splice(plans_.begin(), plans_, found);
    return found != plans_.end();
  };
  const auto has_room = [&](SizedPlan& plan) { return plan.suits_room(batch, settings, engine); };
  if (first_that([&](SizedPlan& plan) { return plan.is_bound_to(batch) && has_room(plan); })) return Found::AsItWas;
  const bool resizes = settings.enables(Pass::Resize);
  if (resizes && first_that([&](SizedPlan& plan) { return plan.bind(batch, settings, engine) && has_room(plan); })) {
    if (has_recurred(batch) && advice.has_room && plans_.size() < kMostRemembered)
      plans_.push_front(plans_.front().fixed_copy());
    return Found::Bound;
  }

  Symbols symbols = resizes ? symbols_for(batch, advice.sizes_change) : Symbols();
  plans_.emplace_front(batch, advice.tries_symbols ? std::move(symbols) : Symbols(), settings, engine);
  // Plans with fixed sizes pile up too, when scalars that were equal differ, or without `resize`.
  const size_t most = is_resizable() || !advice.has_room ? kMostResizable : kMostRemembered;
  size_t alike = 0;
  plans_.remove_if([&](const SizedPlan& plan) { return plan.has_symbols() == is_resizable() && ++alike > most; });
  return Found::Made;
}

// Empty if there are none.
Symbols PlanFamily::symbols_for(const Batch& batch, bool sizes_change) {
  if (first_sizes_.empty()) {
    first_sizes_ = batch.sizes;
    if (!sizes_change) return {};
    // With only one batch to go by, equal sizes share a symbol.
    std::unordered_map<int64_t, int> firsts;
    Symbols guessed;
    for (int64_t size : batch.sizes)
      guessed.push_back(size == 0 || size == 1 ? kFixed : firsts.try_emplace(size, guessed.size()).first->second);
    return symbols_ = std::move(guessed);
  }
  if (symbols_.empty() && batch.sizes == first_sizes_) return {};
  Symbols finer = symbols_.empty() ? Symbols(first_sizes_.size(), kFixed) : symbols_;
  split(finer, first_sizes_, batch.sizes);
  return symbols_ = std::move(finer);
}

bool PlanFamily::has_recurred(const Batch& batch) {
  const uint64_t hash = hash_of(batch.sizes) ^ hash_of(batch.sized_attributes);
  if (std::ranges::count(bound_lately_, hash) > 0) return true;
  if (bound_lately_.size() == kMostRemembered) bound_lately_.erase(bound_lately_.begin());
  bound_lately_.push_back(hash);
  return false;
}

int64_t PlanFamily::bytes() const {
  return std::transform_reduce(plans_.begin(), plans_.end(), int64_t{0}, std::plus(), std::mem_fn(&SizedPlan::bytes));
}

}  // namespace singa
