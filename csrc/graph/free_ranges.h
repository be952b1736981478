#pragma once

#include <cstdint>
#include <map>
#include <set>

namespace singa {

// The free parts of a best-fit allocator's memory. Neighbours merge.
class FreeRanges {
 public:
  // Null if none is large enough.
  char* take(int64_t bytes);
  void give(char* data, int64_t bytes);
  // Drops a free range, if there is exactly this one.
  bool remove(char* data, int64_t bytes);
  const std::map<char*, int64_t>& by_address() const { return by_address_; }

 private:
  std::map<char*, int64_t> by_address_;
  std::set<std::pair<int64_t, char*>> by_size_;
};

}  // namespace singa
