#include "aten/fallback/decomposition.h"

#include <sstream>

#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

using Rules = std::unordered_multimap<c10::OperatorName, Recorder>;

Rules& rules() {
  static Rules& all = never_destroyed<Rules>();
  return all;
}

}  // namespace

Decomposition::Decomposition(std::string_view overloads, const Recorder& rule) {
  std::istringstream words{std::string(overloads)};
  for (std::string overload; words >> overload;) rules().emplace(operator_name(overload), rule);
}

bool decompose(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto [first, last] = rules().equal_range(op.operator_name());
  if (first == last) return false;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return std::any_of(first, last, [&](const Rules::value_type& rule) {
    return record_boxed(rule.first.name.c_str(), stack, op.schema().arguments().size(), rule.second);
  });
}

}  // namespace singa::aten
