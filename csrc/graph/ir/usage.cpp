#include "graph/ir/usage.h"

#include <numeric>

namespace singa {

template <class Int>
Usage::Usage(const BasicGraph<Int>& graph) : facts_(graph.values.size()) {
  std::vector<int> current(graph.allocations.size(), -1);
  for (size_t allocation = 0; allocation < current.size() && graph.allocations[allocation].slot >= 0; ++allocation)
    current[allocation] = allocation;
  regions_.reserve(graph.tasks.size());
  int region = 0;
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    const BasicTask<Int>& task = graph.tasks[t];
    region += !has(task.op(), kLight);
    regions_.push_back(region);
    for (const auto& input : task.inputs) {
      Facts& facts = facts_[input.value];
      if (std::exchange(facts.last_read, t) == t) continue;
      links_.push_back({t, std::exchange(facts.readers, static_cast<int>(links_.size()))});
    }
    for (const auto& output : task.outputs) {
      const Value& value = graph.values[output.value];
      const int previous = std::exchange(current[value.allocation], output.value);
      if (previous >= 0) {
        facts_[previous].overwritten = t;
        facts_[previous].written_once = false;
      }
      facts_[output.value].producer = t;
      facts_[output.value].written_once = previous < 0 && value.base < 0 && !graph.allocations[value.allocation].live;
    }
  }
}

void Usage::readers(int value, std::vector<int>& tasks) const {
  tasks.clear();
  for (int link = facts_[value].readers; link >= 0; link = links_[link].next) tasks.push_back(links_[link].task);
  std::ranges::reverse(tasks);
}

template <class Int>
std::vector<Int> memory_profile(const BasicGraph<Int>& graph,
                                std::type_identity_t<bool (*)(const BasicAllocation<Int>&)> counts) {
  const int count = static_cast<int>(graph.tasks.size());
  std::vector<int> first(graph.allocations.size(), -1);
  std::vector<int> last(graph.allocations.size(), -1);
  for (int t = 0; t < count; ++t) {
    for (const auto* uses : {&graph.tasks[t].inputs, &graph.tasks[t].outputs}) {
      for (const auto& use : *uses) {
        const int allocation = graph.values[use.value].allocation;
        if (std::exchange(last[allocation], t) < 0) first[allocation] = t;
      }
    }
  }
  std::vector<Int> bytes(count + 1);
  for (size_t p = 0; p < graph.allocations.size(); ++p) {
    const BasicAllocation<Int>& allocation = graph.allocations[p];
    if (first[p] < 0 || !counts(allocation)) continue;
    bytes[allocation.fresh ? first[p] : 0] += allocation.bytes;
    bytes[allocation.live ? count : last[p] + 1] -= allocation.bytes;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  bytes.pop_back();
  return bytes;
}

template Usage::Usage(const Graph&);
template Usage::Usage(const passes::Graph&);
template std::vector<int64_t> memory_profile(const Graph&, bool (*)(const Allocation&));
template std::vector<Size> memory_profile(const passes::Graph&, bool (*)(const passes::Allocation&));

}  // namespace singa
