#pragma once

#include <list>
#include <unordered_map>

#include "graph/plan/plan_family.h"

namespace singa {

// Plans, by the structure, aliasing and liveness of their batch. Beyond a small bound, it keeps only those that the
// program is likely to come back to.
class PlanCache {
 public:
  struct Result {
    Plan& plan;  // valid until the next call
    bool hit;    // no pass had to run
  };

  Result find(const Batch& batch, const Settings& settings, const Engine& engine);
  // Plans age by flushes, however many batches each has.
  void count_flush();
  void clear();

 private:
  struct Entry {
    uint64_t hash;
    int64_t settings;
    std::vector<int64_t> structure;
    int64_t last_use = 0;
    int64_t lifetime = 0;  // after its last use
    int64_t bytes = 0;
    PlanFamily family{};
  };

  Entry& move_to_front(const Batch& batch, const Settings& settings);
  void evict();
  void drop(std::list<Entry>::iterator entry);

  std::list<Entry> entries_;  // the most recent first
  std::unordered_map<uint64_t, std::list<Entry>::iterator> by_hash_;
  std::unordered_map<uint64_t, int64_t> evicted_;  // when each was last used
  int64_t bytes_ = 0;
  int64_t now_ = 0;
  int64_t sizes_change_until_ = 0;
  int64_t misses_with_symbols_ = 0;                     // flushes, since the last hit
  bool has_missed_ = false, has_made_symbols_ = false;  // in this flush
};

}  // namespace singa
