#include "graph/plan/plan_cache.h"

#include "graph/support/hash.h"

namespace singa {
namespace {

// Within these bounds, all plans stay. The first is about 8,000 ops. The second includes the tables that some kernels
// keep, which grow with their tensors.
constexpr int64_t kSmallBytes = 12 << 20;
constexpr int64_t kSmallBytesWithTables = 48 << 20;
// Beyond them, a plan stays for this many flushes after its last use, or for twice the longest that it has waited.
constexpr int64_t kLifetimeOfUnused = 8;
constexpr int64_t kLifetimeOfReused = 256;
// About 170,000 ops.
constexpr int64_t kMostBytes = 256 << 20;
constexpr size_t kMostEvicted = 8192;
// After a plan has been bound to new sizes, new structures are expected to change theirs for this many flushes.
constexpr int64_t kFlushesOfChange = 8;
// A plan with symbols takes longer to make. Some programs, such as those of packed sequences, never use
// one twice. After this many flushes that made one, with no hit between them, only an occasional flush tries again.
constexpr int64_t kMostVainFlushes = 8, kFlushesPerRetry = 32;

// Those that a plan depends on.
int64_t key_of(const Settings& settings) {
  return static_cast<int64_t>(settings.disabled) << 16 | static_cast<int64_t>(settings.schedule) << 8 |
         settings.least_memory << 2 | settings.any_size << 1 | int{settings.guard_bytes};
}

}  // namespace

PlanCache::Result PlanCache::find(const Batch& batch, const Settings& settings, const Engine& engine) {
  using Found = PlanFamily::Found;
  Entry& entry = move_to_front(batch, settings);
  if (!settings.enables(Pass::PlanCache)) entry.family = {};
  const bool has_room = bytes_ < kSmallBytes && cached_bytes(Cache::Plans) < kSmallBytesWithTables;
  const bool tries_symbols = misses_with_symbols_ < kMostVainFlushes || now_ % kFlushesPerRetry == 0;
  const bool was_planned = entry.bytes > 0;
  const Found found = entry.family.find(batch, settings, engine, {now_ < sizes_change_until_, tries_symbols, has_room});
  if (found != Found::Made && entry.last_use < now_)
    entry.lifetime = std::max({entry.lifetime, kLifetimeOfReused, 2 * (now_ - entry.last_use)});
  entry.last_use = now_;
  if (found != Found::AsItWas) {
    if (was_planned && entry.family.is_resizable()) sizes_change_until_ = now_ + kFlushesOfChange;
    const int64_t bytes = entry.family.bytes();
    bytes_ += bytes - std::exchange(entry.bytes, bytes);
  }
  if (found == Found::Made) {
    has_missed_ = true;
    has_made_symbols_ |= entry.family.is_resizable();
    evict();
  }
  Plan& plan = entry.family.first();
  if (plan.lacks_scratch) lay_out(plan, settings, engine);
  return {plan, found != Found::Made};
}

void PlanCache::count_flush() {
  ++now_;
  misses_with_symbols_ = has_missed_ ? misses_with_symbols_ + has_made_symbols_ : 0;
  has_missed_ = has_made_symbols_ = false;
}

PlanCache::Entry& PlanCache::move_to_front(const Batch& batch, const Settings& settings) {
  const int64_t key = key_of(settings);
  const auto matches = [&](const Entry& entry) { return entry.settings == key && entry.structure == batch.structure; };
  if (!entries_.empty() && matches(entries_.front())) return entries_.front();
  const uint64_t hash = hash_of(batch.structure) ^ key;
  if (const auto found = by_hash_.find(hash); found != by_hash_.end()) {
    entries_.splice(entries_.begin(), entries_, found->second);
    if (matches(entries_.front())) return entries_.front();
    drop(entries_.begin());
  }
  // It joins the cache only once nothing more can throw.
  std::list<Entry> made;
  made.push_back({hash, key, batch.structure, now_, kLifetimeOfUnused});
  by_hash_[hash] = made.begin();
  entries_.splice(entries_.begin(), made);
  if (const auto evicted = evicted_.extract(hash))
    entries_.front().lifetime = std::max(kLifetimeOfUnused, 2 * (now_ - evicted.mapped()));
  return entries_.front();
}

void PlanCache::evict() {
  const auto is_full = [&] { return bytes_ > kSmallBytes || cached_bytes(Cache::Plans) > kSmallBytesWithTables; };
  for (auto next = entries_.end(); is_full() && std::prev(next) != entries_.begin();) {
    const auto entry = std::prev(next);
    if (now_ - entry->last_use <= entry->lifetime) {
      next = entry;
      continue;
    }
    if (evicted_.size() == kMostEvicted) evicted_.clear();
    evicted_[entry->hash] = entry->last_use;
    drop(entry);
  }
  // The two latest stay whatever their size: a step may be a forward graph and a backward graph.
  while (cached_bytes(Cache::Plans) > kMostBytes && entries_.size() > 2) drop(std::prev(entries_.end()));
}

void PlanCache::clear() { *this = PlanCache(); }

void PlanCache::drop(std::list<Entry>::iterator entry) {
  bytes_ -= entry->bytes;
  by_hash_.erase(entry->hash);
  entries_.erase(entry);
}

}  // namespace singa
