// The first few, or all, of each contiguous row in order. NaN is the largest. A full sort is stable,
// and a selection makes the same standard calls as PyTorch's, so that it breaks ties alike.
#include "cpu/kernels/elementwise/loops.h"
#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Below this share of a row, a heap is quicker than partitioning.
constexpr int64_t kHeapShare = 64;

template <class Entry, class Before>
void arrange(Entry* first, int64_t kept, int64_t length, const Sorting& rule, Before before) {
  if (rule.stable) return std::stable_sort(first, first + length, before);
  if (kept * kHeapShare <= length) return std::partial_sort(first, first + kept, first + length, before);
  std::nth_element(first, first + kept - 1, first + length, before);
  if (rule.sorted) std::sort(first, first + kept - 1, before);
}

template <class T>
Kernel sort(int64_t rows, int64_t length, int64_t kept, Sorting rule) {
  return [=](const Arguments& arguments) {
    using Entry = std::pair<T, int64_t>;
    const auto less = [](T a, T b) { return a < b || (a == a && b != b); };
    const auto before = [=](const Entry& a, const Entry& b) {
      return rule.descending ? less(b.first, a.first) : less(a.first, b.first);
    };
    const int threads = static_cast<int>(std::min<int64_t>(rows, threads_for(rows * length, arguments.threads)));
    const Scratch scratch(threads * length * sizeof(Entry));
    parallel(rows, threads, [&](int64_t begin, int64_t end, int part) {
      Entry* entries = reinterpret_cast<Entry*>(scratch.data()) + part * length;
      for (int64_t row = begin; row < end; ++row) {
        const T* values = reinterpret_cast<const T*>(arguments.inputs[0]) + row * length;
        for (int64_t i = 0; i < length; ++i) entries[i] = {values[i], i};
        arrange(entries, kept, length, rule, before);
        for (int64_t i = 0; i < kept; ++i) {
          reinterpret_cast<T*>(arguments.outputs[0])[row * kept + i] = entries[i].first;
          reinterpret_cast<int64_t*>(arguments.outputs[1])[row * kept + i] = entries[i].second;
        }
      }
    });
  };
}

}  // namespace

Kernel sort_kernel(const Task& task, const InputAliases&) {
  const View &in = task.inputs[0].view, &out = task.outputs[0].view;
  const int64_t length = in.sizes[in.rank() - 1];
  const int64_t kept = out.sizes[in.rank() - 1];
  return with_compute_type(in.dtype, [&]<class T>(T) {
    return sort<T>(in.numel() / length, length, kept, task.operation.attributes.as<Sorting>());
  });
}

}  // namespace singa::cpu::SINGA_ISA
