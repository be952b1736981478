#include "graph/free_ranges.h"

namespace singa {

char* FreeRanges::take(int64_t bytes) {
  const auto fit = by_size_.lower_bound({bytes, nullptr});
  if (fit == by_size_.end()) return nullptr;
  const auto [size, data] = *fit;
  remove(data, size);
  if (size > bytes) give(data + bytes, size - bytes);
  return data;
}

void FreeRanges::give(char* data, int64_t bytes) {
  if (const auto next = by_address_.find(data + bytes); next != by_address_.end()) {
    bytes += next->second;
    remove(next->first, next->second);
  }
  if (const auto after = by_address_.lower_bound(data); after != by_address_.begin()) {
    const auto [before, size] = *std::prev(after);
    if (before + size == data) {
      remove(before, size);
      data = before;
      bytes += size;
    }
  }
  by_address_.emplace(data, bytes);
  by_size_.emplace(bytes, data);
}

bool FreeRanges::remove(char* data, int64_t bytes) { return by_size_.erase({bytes, data}) && by_address_.erase(data); }

}  // namespace singa
