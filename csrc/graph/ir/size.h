// The integers that passes compute with: extents, strides, offsets and bytes.
//
// A size is a constant, or a term over the sizes that may differ from one batch to the next. Arithmetic on terms is
// noted in the thread's trace. A comparison is answered for the batch at hand, and the answer is noted as a guard. For
// any other batch that passes the guards, the passes would take the same path, so evaluating the terms gives its graph.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace singa {

class Size {
 public:
  Size() = default;
  Size(int64_t constant) : bits_(constant) {}

  bool varies() const { return bits_ < kFirstTerm + kMostTerms; }
  // Its value in the batch at hand. Nothing is guarded, so this is only for choices that are right at any size.
  int64_t example() const { return varies() ? traced_example() : bits_; }
  // Its value, given those of a trace's terms.
  int64_t value(std::span<const int64_t> terms) const { return varies() ? terms[bits_ - kFirstTerm] : bits_; }

  friend Size operator+(Size a, Size b) { return are_fixed(a, b) ? a.bits_ + b.bits_ : apply(Operator::Add, a, b); }
  friend Size operator-(Size a, Size b) { return are_fixed(a, b) ? a.bits_ - b.bits_ : apply(Operator::Sub, a, b); }
  friend Size operator*(Size a, Size b) { return are_fixed(a, b) ? a.bits_ * b.bits_ : apply(Operator::Mul, a, b); }
  friend Size operator/(Size a, Size b) { return are_fixed(a, b) ? a.bits_ / b.bits_ : apply(Operator::Div, a, b); }
  friend Size operator%(Size a, Size b) { return are_fixed(a, b) ? a.bits_ % b.bits_ : apply(Operator::Mod, a, b); }
  Size& operator+=(Size other) { return *this = *this + other; }
  Size& operator-=(Size other) { return *this = *this - other; }
  Size& operator*=(Size other) { return *this = *this * other; }

  friend bool operator==(Size a, Size b) {
    return a.bits_ == b.bits_ || (!are_fixed(a, b) && !guard(Operator::Differ, a, b));
  }
  friend bool operator<(Size a, Size b) { return are_fixed(a, b) ? a.bits_ < b.bits_ : guard(Operator::Less, a, b); }
  friend bool operator>(Size a, Size b) { return b < a; }
  friend bool operator<=(Size a, Size b) { return !(b < a); }
  friend bool operator>=(Size a, Size b) { return !(a < b); }

  // These three guard nothing. A test that is built of them guards only its outcome, and so holds for more sizes.
  friend Size differ(Size a, Size b) { return are_fixed(a, b) ? a.bits_ != b.bits_ : apply(Operator::Differ, a, b); }
  friend Size either(Size a, Size b) { return are_fixed(a, b) ? a.bits_ || b.bits_ : apply(Operator::Or, a, b); }
  friend Size smaller(Size a, Size b) {
    return are_fixed(a, b) ? std::min(a.bits_, b.bits_) : apply(Operator::Min, a, b);
  }

 private:
  friend class SizeTrace;
  enum class Operator : uint8_t { Symbol, Add, Sub, Mul, Div, Mod, Min, Differ, Less, Or };

  // A term's number is held in a range that no real size reaches.
  static constexpr int64_t kFirstTerm = INT64_MIN, kMostTerms = int64_t{1} << 32;

  static bool are_fixed(Size a, Size b) { return !a.varies() && !b.varies(); }
  static Size apply(Operator op, Size a, Size b);
  static bool guard(Operator op, Size a, Size b);
  int64_t traced_example() const;

  int64_t bits_;
};

inline int64_t differ(int64_t a, int64_t b) { return a != b; }
inline int64_t either(int64_t a, int64_t b) { return a || b; }
inline int64_t example_of(int64_t size) { return size; }
inline int64_t example_of(Size size) { return size.example(); }

// The terms and guards of one run of the passes.
class SizeTrace {
 public:
  // While one lives, the trace is its thread's.
  class Scope {
   public:
    explicit Scope(SizeTrace& trace);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    friend class Size;
    friend class SizeTrace;

    struct Key {
      Size::Operator op;
      int64_t a, b;
      bool operator==(const Key&) const = default;
    };
    struct Hash {
      size_t operator()(const Key& key) const;
    };

    SizeTrace& trace_;
    std::unordered_map<Key, Size, Hash> known_;  // so that the layers of a model share their terms
  };

  // Stands for the size at this position of a batch's key.
  Size symbol(size_t position, int64_t example);
  // Fills in the terms' values for the sizes of another batch. False if a guard fails.
  bool evaluate(std::span<const int64_t> sizes, std::vector<int64_t>& terms) const;

  bool empty() const { return terms_.empty(); }
  int64_t bytes() const { return std::ssize(terms_) * int64_t{sizeof(Term)}; }

 private:
  friend class Size;

  struct Term {
    Size::Operator op;
    bool is_guard;  // its value must be the example
    Size a, b;
    int64_t example;
  };

  static int64_t compute(Size::Operator op, int64_t a, int64_t b);
  Size add(const Term& term);

  std::vector<Term> terms_;
};

}  // namespace singa
