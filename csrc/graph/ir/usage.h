// Who writes and reads each value: the facts that passes decide by. Tasks are named by position.
#pragma once

#include <limits>

#include "graph/ir/graph.h"

namespace singa {

constexpr int kNever = std::numeric_limits<int>::max();

class Usage {
 public:
  struct Facts {
    int producer = -1;
    int last_read = -1;
    int overwritten = kNever;  // by the next write to its allocation
    // One write makes all of it, in a temporary allocation that holds nothing else. Passes are free with it.
    bool written_once = false;
    int readers = -1;  // the head of a list
  };

  template <class Int>
  explicit Usage(const BasicGraph<Int>& graph);

  Facts& operator[](int value) { return facts_[value]; }
  const Facts& operator[](int value) const { return facts_[value]; }
  // The tasks that read the value, each once, in order.
  void readers(int value, std::vector<int>& tasks) const;
  // The task's fusion region. The tasks of one have no heavy kernel between them, so moving work within it holds
  // little memory.
  int region(int task) const { return regions_[task]; }

 private:
  struct Link {
    int task, next;
  };

  std::vector<Facts> facts_;
  std::vector<Link> links_;
  std::vector<int> regions_;
};

// The bytes held during each task by the allocations that `counts` picks, if each is allocated at its
// first write and freed after its last use.
template <class Int>
std::vector<Int> memory_profile(const BasicGraph<Int>& graph,
                                std::type_identity_t<bool (*)(const BasicAllocation<Int>&)> counts);

}  // namespace singa
