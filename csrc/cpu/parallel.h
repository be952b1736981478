// How kernels cut their work for the threads, and each thread's working memory.
#pragma once

#include <atomic>

#include "graph/runtime/scratch.h"
#include "graph/runtime/team.h"
#include "graph/support/dims.h"

namespace singa::cpu {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  bool contains(int64_t i) const { return (i >= begin) & (i < end); }
};

// Fewer elements than this per thread are not worth waking it.
constexpr int64_t kGrain = 16384;

inline int threads_for(int64_t work, int available, int64_t grain = kGrain) {
  return static_cast<int>(std::clamp<int64_t>(work / grain, 1, available));
}

// The start of part `index` when `count` items are split into `parts` nearly equal ones.
inline int64_t split_point(int64_t count, int64_t parts, int64_t index) {
  return count / parts * index + std::min(index, count % parts);
}

// Calls body(begin, end, part) for up to `parts` ranges that make up [0, count). The ranges depend
// on the arguments alone, so results repeat. See team::run_parts for who runs them.
template <class Body>
void parallel(int64_t count, int parts, const Body& body) {
  parts = static_cast<int>(std::min<int64_t>(parts, count));
  if (parts <= 1) return body(int64_t{0}, count, 0);
  team::run_parts(parts,
                  [&](int part) { body(split_point(count, parts, part), split_point(count, parts, part + 1), part); });
}

// Calls body(job, part) for each job. A thread starts on its own range of them, for the sake of its
// cache, and then helps the others, so a result must not depend on which part computes it.
void share_jobs(int64_t count, int parts, FunctionRef<void(int64_t, int)> body);

// Into how many jobs to cut work on this many elements, so that a thread which falls behind delays no other.
inline int64_t jobs_for(int64_t elements, int threads) {
  constexpr int64_t kLeastElements = 2 * kGrain, kMostPerThread = 16;
  return threads == 1 ? 1 : threads * std::clamp<int64_t>(elements / threads / kLeastElements, 1, kMostPerThread);
}

// As `parallel`, with up to `jobs` ranges, which are shared out as by `share_jobs`.
template <class Body>
void share_range(int64_t count, int64_t jobs, int parts, const Body& body) {
  jobs = std::min(jobs, count);
  if (jobs == 1) return body(int64_t{0}, count, 0);
  share_jobs(jobs, parts, [&](int64_t job, int part) {
    body(split_point(count, jobs, job), split_point(count, jobs, job + 1), part);
  });
}

// Cache-sized scratch memory for each part of a parallel loop. Kernels that run one after the other
// share it; it is valid until the kernel makes another Workspace of the same bank.
class Workspace {
 public:
  enum Bank { kFirst, kSecond };

  Workspace(int64_t bytes_per_part, int parts, Bank bank = kFirst);
  char* operator[](int part) const { return data_ + part * stride_; }

 private:
  char* data_;
  int64_t stride_;
};

// Half of one core's second-level cache: the share that a kernel's reused block may take.
int64_t cache_budget_bytes();

}  // namespace singa::cpu
