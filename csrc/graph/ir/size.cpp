#include "graph/ir/size.h"

namespace singa {
namespace {

thread_local SizeTrace::Scope* current = nullptr;

}  // namespace

Size Size::apply(Operator op, Size a, Size b) {
  const bool commutes = op != Operator::Sub && op != Operator::Div && op != Operator::Mod && op != Operator::Less;
  if (commutes && a.bits_ > b.bits_) std::swap(a, b);  // which puts a constant second
  if (a.bits_ == b.bits_ && (op == Operator::Sub || op == Operator::Differ || op == Operator::Less)) return 0;
  if (b.bits_ == 0 && (op == Operator::Add || op == Operator::Sub)) return a;
  if (b.bits_ == 1 && (op == Operator::Mul || op == Operator::Div)) return a;
  if (b.bits_ == 0 && op == Operator::Mul) return 0;
  if (a.bits_ == 0 && (op == Operator::Div || op == Operator::Mod)) return 0;
  if (b.bits_ != 0 && !b.varies() && op == Operator::Or) return 1;

  const SizeTrace::Scope::Key key{op, a.bits_, b.bits_};
  if (const auto found = current->known_.find(key); found != current->known_.end()) return found->second;
  const Size term = current->trace_.add({op, false, a, b, SizeTrace::compute(op, a.example(), b.example())});
  current->known_.emplace(key, term);
  return term;
}

bool Size::guard(Operator op, Size a, Size b) {
  const Size answer = apply(op, a, b);
  if (answer.varies()) current->trace_.terms_[answer.bits_ - kFirstTerm].is_guard = true;
  return answer.example() != 0;
}

int64_t Size::traced_example() const { return current->trace_.terms_[bits_ - kFirstTerm].example; }

SizeTrace::Scope::Scope(SizeTrace& trace) : trace_(trace) { current = this; }
SizeTrace::Scope::~Scope() { current = nullptr; }

size_t SizeTrace::Scope::Hash::operator()(const Key& key) const {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  return ((static_cast<uint64_t>(key.a) * kOdd) ^ static_cast<uint64_t>(key.b)) * kOdd + static_cast<uint64_t>(key.op);
}

Size SizeTrace::symbol(size_t position, int64_t example) {
  return add({Size::Operator::Symbol, false, static_cast<int64_t>(position), 0, example});
}

Size SizeTrace::add(const Term& term) {
  terms_.push_back(term);
  return Size::kFirstTerm + std::ssize(terms_) - 1;
}

// A term may be evaluated before the guard that rules its operands out, so it is defined for all of them.
int64_t SizeTrace::compute(Size::Operator op, int64_t a, int64_t b) {
  using Operator = Size::Operator;
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  switch (op) {
    case Operator::Add:
      return static_cast<int64_t>(x + y);
    case Operator::Sub:
      return static_cast<int64_t>(x - y);
    case Operator::Mul:
      return static_cast<int64_t>(x * y);
    case Operator::Div:
      return b > 0 ? a / b : 0;
    case Operator::Mod:
      return b > 0 ? a % b : 0;
    case Operator::Min:
      return std::min(a, b);
    case Operator::Differ:
      return a != b;
    case Operator::Less:
      return a < b;
    case Operator::Or:
      return a || b;
    case Operator::Symbol:
      break;
  }
  return a;
}

bool SizeTrace::evaluate(std::span<const int64_t> sizes, std::vector<int64_t>& terms) const {
  terms.resize(terms_.size());
  for (size_t i = 0; i < terms_.size(); ++i) {
    const auto& [op, is_guard, a, b, example] = terms_[i];
    terms[i] = op == Size::Operator::Symbol ? sizes[a.bits_] : compute(op, a.value(terms), b.value(terms));
    if (is_guard && terms[i] != example) return false;
  }
  return true;
}

}  // namespace singa
