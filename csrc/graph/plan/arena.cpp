// Offsets for a plan's temporaries and scratch memory in the one arena that all plans share.
//
// Memory that comes from a block, ends up in one, or comes from a fallback stays outside. So does a
// temporary that fits into memory which those need only at another time, such as the gradients'.
#include <bit>
#include <numeric>

#include "graph/plan/plan.h"

namespace singa {
namespace {

// Fitting is quadratic, so only the largest temporaries get it. Others of this size go to the pool.
constexpr size_t kMostFitted = 512;
constexpr int64_t kLargeBytes = 32 << 10;
constexpr int64_t kAlignment = 64;
// Keeps tensors of one size, which a kernel walks in step, from sharing cache sets.
constexpr int64_t kStagger = 5 * kAlignment;

// One piece of memory, as it is handed from one allocation to the next.
struct Span {
  int64_t bytes;
  int first, last;  // steps
  bool outside;
  int64_t offset = -1;
};

// `span_of` has an entry for each allocation, and then one for each step's scratch memory.
std::vector<Span> find_spans(const Plan& plan, bool with_scratch, std::vector<int>& span_of) {
  const int count = static_cast<int>(plan.steps.size());
  std::vector<Span> spans;
  spans.reserve(count);
  // What one step of a wave uses is in use during all of them.
  for (int t = 0, first = 0, last = -1; t < count; ++t) {
    const Plan::Step& step = plan.steps[t];
    if (t > last) {
      first = t;
      last = t + step.wave_length - 1;
    }
    const auto touch = [&](const Plan::Access& access, bool adopted) {
      const Allocation& allocation = plan.graph.allocations[access.allocation];
      int& number = span_of[access.allocation];
      if (number < 0 && access.reuses >= 0) number = span_of[access.reuses];
      if (number < 0) {
        number = static_cast<int>(spans.size());
        spans.push_back({allocation.bytes, allocation.fresh ? first : 0, last, adopted || !allocation.fresh});
      }
      spans[number].last = allocation.live ? count - 1 : std::max(spans[number].last, last);
      spans[number].outside |= allocation.live;
    };
    for (const Plan::Access& input : step.inputs) touch(input, false);
    for (const Plan::Access& output : step.outputs) touch(output, !step.kernel);
    if (!with_scratch || step.scratch_bytes == 0) continue;
    span_of[plan.graph.allocations.size() + t] = static_cast<int>(spans.size());
    spans.push_back({step.scratch_bytes, first, last, false});
  }
  return spans;
}

// Takes out the spans that do not raise the peak of what is outside.
void move_to_slack(std::vector<Span*>& large, const std::vector<Span>& spans, size_t steps) {
  std::vector<int64_t> outside(steps + 1);
  for (const Span& span : spans) {
    if (span.outside) {
      outside[span.first] += span.bytes;
      outside[span.last + 1] -= span.bytes;
    }
  }
  std::partial_sum(outside.begin(), outside.end(), outside.begin());
  const int64_t peak = std::ranges::max(outside);
  std::erase_if(large, [&](const Span* span) {
    const std::span during(outside.begin() + span->first, outside.begin() + span->last + 1);
    if (std::ranges::any_of(during, [&](int64_t bytes) { return bytes + span->bytes > peak; })) return false;
    for (int64_t& bytes : during) bytes += span->bytes;
    return true;
  });
}

// Each, from the largest, goes into the lowest gap among those that live at the same time. Returns the end.
int64_t fit_large(const std::vector<Span*>& large) {
  struct Placed {
    int64_t begin, end;
    int first, last;
  };
  std::vector<Placed> placed;  // by offset
  int64_t end = 0;
  for (Span* span : large) {
    const int64_t bytes = round_up(span->bytes, kAlignment) + kStagger;
    span->offset = 0;
    for (const Placed& other : placed) {
      if (other.begin >= span->offset + bytes) break;
      if (other.first <= span->last && span->first <= other.last) span->offset = std::max(span->offset, other.end);
    }
    placed.insert(std::ranges::upper_bound(placed, span->offset, {}, &Placed::begin),
                  {span->offset, span->offset + bytes, span->first, span->last});
    end = std::max(end, span->offset + bytes);
  }
  return end;
}

// Small spans take turns in slots of a power of two, from `end` on. Returns the new end.
int64_t fit_small(std::vector<Span>& spans, int64_t end) {
  std::array<std::vector<const Span*>, std::bit_width(uint64_t{kLargeBytes})> heaps;  // the first to end on top
  const auto ends_later = [](const Span* a, const Span* b) { return a->last > b->last; };
  for (Span& span : spans) {
    if (span.outside || span.bytes >= kLargeBytes) continue;
    const int size_class = std::bit_width(static_cast<uint64_t>(std::max(span.bytes, kAlignment) - 1));
    std::vector<const Span*>& heap = heaps[size_class];
    if (!heap.empty() && heap.front()->last < span.first) {
      span.offset = heap.front()->offset;
      std::ranges::pop_heap(heap, ends_later);
      heap.pop_back();
    } else {
      span.offset = std::exchange(end, end + (int64_t{1} << size_class));
    }
    heap.push_back(&span);
    std::ranges::push_heap(heap, ends_later);
  }
  return end;
}

}  // namespace

void lay_out_arena(Plan& plan, bool with_scratch) {
  const size_t allocations = plan.graph.allocations.size();
  std::vector<int> span_of(allocations + plan.steps.size(), -1);
  std::vector<Span> spans = find_spans(plan, with_scratch, span_of);
  std::vector<Span*> large;
  for (Span& span : spans) {
    if (!span.outside && span.bytes >= kLargeBytes) large.push_back(&span);
  }
  std::ranges::stable_sort(large, std::greater(), &Span::bytes);
  if (large.size() > kMostFitted) large.resize(kMostFitted);
  if (!large.empty()) move_to_slack(large, spans, plan.steps.size());
  plan.arena_bytes = fit_small(spans, fit_large(large));
  for (size_t i = 0; i < span_of.size(); ++i) {
    if (span_of[i] < 0) continue;
    (i < allocations ? plan.arena_offsets[i] : plan.steps[i - allocations].scratch_offset) = spans[span_of[i]].offset;
  }
}

}  // namespace singa
