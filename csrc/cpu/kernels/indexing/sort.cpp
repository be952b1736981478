// The first few, or all, of each contiguous row in order. NaN is the largest. A full sort is stable,
// and a selection makes the same standard calls as PyTorch's, so that it breaks ties alike.
#include <bit>
#include <numeric>

#include "cpu/kernels/elementwise/loops.h"
#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Below this share of a row, a heap is quicker than partitioning.
constexpr int64_t kHeapShare = 64;
// From this length on, a pass for each byte of the keys is quicker than comparing them.
constexpr int64_t kLeastForRadix = 96;

template <class T>
using Entry = std::pair<T, int64_t>;

// An unsigned integer that is ordered as the value is. The two zeros are equal, and so are all NaNs.
template <class T>
SINGA_INLINE auto key_of(T value) {
  using Key = std::make_unsigned_t<LaneInteger<T>>;
  constexpr Key kSign = Key{1} << (8 * sizeof(T) - 1);
  const Key bits = std::bit_cast<Key>(value == 0 ? T(0) : value);
  if (std::is_integral_v<T>) return bits ^ kSign;
  return value != value ? ~Key{0} : bits & kSign ? ~bits : bits | kSign;
}

// `memory` has room for two entries for each value.
template <class T>
void radix_sort(const T* values, int64_t length, bool descending, char* memory, int64_t* positions) {
  using Key = decltype(key_of(T{}));
  struct Keyed {
    Key key, position;
  };
  Keyed *from = reinterpret_cast<Keyed*>(memory), *to = from + length;
  uint32_t counts[sizeof(Key)][256] = {};
  for (int64_t i = 0; i < length; ++i) {
    from[i] = {descending ? ~key_of(values[i]) : key_of(values[i]), static_cast<Key>(i)};
#pragma GCC unroll 8
    for (size_t byte = 0; byte < sizeof(Key); ++byte) ++counts[byte][from[i].key >> 8 * byte & 255];
  }
  for (size_t byte = 0; byte < sizeof(Key); ++byte) {
    uint32_t* const next = counts[byte];
    if (next[from[0].key >> 8 * byte & 255] == length) continue;
    std::exclusive_scan(next, next + 256, next, uint32_t{0});
    for (int64_t i = 0; i < length; ++i) to[next[from[i].key >> 8 * byte & 255]++] = from[i];
    std::swap(from, to);
  }
  for (int64_t i = 0; i < length; ++i) positions[i] = from[i].position;
}

// As std::partial_sort, but runs of values that cannot enter the heap are passed over a vector at a time.
template <class T, class Before>
void select_by_heap(const T* values, int64_t length, int64_t kept, bool descending, Entry<T>* heap, Before before) {
  constexpr int64_t kRun = 64;
  for (int64_t i = 0; i < kept; ++i) heap[i] = {values[i], i};
  std::make_heap(heap, heap + kept, before);
  for (int64_t start = kept; start < length; start += kRun) {
    const int64_t end = std::min(length, start + kRun);
    const T last = heap[0].first;
    LaneInteger<T> any = 0;
    for (int64_t i = start; i < end; ++i) any |= descending ? !(values[i] <= last) : !(values[i] >= last);
    for (int64_t i = start; any && i < end; ++i) {
      heap[kept] = {values[i], i};
      if (before(heap[kept], heap[0])) std::pop_heap(heap, heap + kept + 1, before);
    }
  }
  std::sort_heap(heap, heap + kept, before);
}

template <class T>
void arrange(const T* values, int64_t length, int64_t kept, const Sorting& rule, char* memory, int64_t* positions) {
  if (rule.stable && length >= kLeastForRadix && length <= UINT32_MAX)
    return radix_sort(values, length, rule.descending, memory, positions);
  const auto less = [](T a, T b) { return a < b || (a == a && b != b); };
  const auto before = [&](const Entry<T>& a, const Entry<T>& b) {
    return rule.descending ? less(b.first, a.first) : less(a.first, b.first);
  };
  Entry<T>* const entries = reinterpret_cast<Entry<T>*>(memory);
  if (!rule.stable && kept * kHeapShare <= length) {
    select_by_heap(values, length, kept, rule.descending, entries, before);
  } else {
    for (int64_t i = 0; i < length; ++i) entries[i] = {values[i], i};
    if (rule.stable) {
      std::sort(entries, entries + length, [&](const Entry<T>& a, const Entry<T>& b) {
        return before(a, b) || (!before(b, a) && a.second < b.second);
      });
    } else {
      std::nth_element(entries, entries + kept - 1, entries + length, before);
      if (rule.sorted) std::sort(entries, entries + kept - 1, before);
    }
  }
  for (int64_t i = 0; i < kept; ++i) positions[i] = entries[i].second;
}

template <class T>
Kernel sort(int64_t rows, int64_t length, int64_t kept, Sorting rule) {
  const bool by_heap = !rule.stable && kept * kHeapShare <= length;
  const int64_t bytes = rule.stable ? 4 * sizeof(T) * length : (by_heap ? kept + 1 : length) * sizeof(Entry<T>);
  return [=](const Arguments& arguments) {
    const int threads =
        std::min<int64_t>(rows, threads_for(rows * length, arguments.threads, by_heap ? kGrain : kGrain / 8));
    const Scratch scratch(threads * round_up(bytes, kLineBytes));
    parallel(rows, threads, [&](int64_t begin, int64_t end, int part) {
      for (int64_t row = begin; row < end; ++row) {
        const T* const values = reinterpret_cast<const T*>(arguments.inputs[0]) + row * length;
        int64_t* const positions = reinterpret_cast<int64_t*>(arguments.outputs[1]) + row * kept;
        arrange(values, length, kept, rule, scratch.data() + part * round_up(bytes, kLineBytes), positions);
        for (int64_t i = 0; i < kept; ++i)
          reinterpret_cast<T*>(arguments.outputs[0])[row * kept + i] = values[positions[i]];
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
