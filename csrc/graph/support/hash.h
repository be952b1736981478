#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace singa {

inline uint64_t hash_of(std::span<const int64_t> words) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(words.data()), words.size_bytes()});
}

}  // namespace singa
