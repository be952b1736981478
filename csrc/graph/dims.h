#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace singa {

// Sizes or strides. The usual ranks are stored inline, so that recording an op rarely allocates.
class Dims {
 public:
  Dims() = default;
  explicit Dims(size_t count, int64_t value = 0) {
    for (size_t i = 0; i < count; ++i) push_back(value);
  }
  Dims(const int64_t* first, const int64_t* last) {
    for (; first != last; ++first) push_back(*first);
  }
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}

  size_t size() const { return size_; }
  int64_t* begin() { return size_ <= kInline ? inline_ : spilled_.data(); }
  const int64_t* begin() const { return size_ <= kInline ? inline_ : spilled_.data(); }
  int64_t* end() { return begin() + size_; }
  const int64_t* end() const { return begin() + size_; }
  int64_t& operator[](size_t i) { return begin()[i]; }
  int64_t operator[](size_t i) const { return begin()[i]; }

  void push_back(int64_t value) {
    if (size_ < kInline) {
      inline_[size_] = value;
    } else {
      if (size_ == kInline) spilled_.assign(inline_, inline_ + kInline);
      spilled_.push_back(value);
    }
    ++size_;
  }

  int64_t product() const {
    int64_t total = 1;
    for (int64_t value : *this) total *= value;
    return total;
  }

  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  static constexpr size_t kInline = 5;  // a batch of volumes
  size_t size_ = 0;
  int64_t inline_[kInline] = {};
  std::vector<int64_t> spilled_;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace singa
