#include <ATen/native/TypeProperties.h>

#include "aten/ops/indexing/indexing.h"

namespace singa::aten {
namespace {

// Each element is compared with each of the others. More of them than this are sorted and searched.
constexpr int64_t kMostTestElements = 64;
// A search by gathers loses to the CPU's sort for more elements than this.
constexpr int64_t kMostSearched = 1 << 14;

Tensor is_among_sorted(const char* name, const Tensor& elements, const Tensor& tests) {
  Tensor sorted = std::get<0>(tests.sort(std::optional(true), 0, false));
  // NaN comes last and would mislead the search, so there it stands as infinity.
  const Tensor keys = sorted.is_floating_point() ? sorted.nan_to_num(INFINITY, INFINITY, -INFINITY) : sorted;
  const Tensor places = search_rows(name, keys, elements, Formula::Ge).clamp_max(tests.numel() - 1);
  return sorted.index_select(0, places.view(-1)).view(elements.sizes()).eq(elements);
}

const Native isin("isin.Tensor_Tensor", [](Call& call) {
  const Tensor& given_elements = call.tensor(0);
  const Tensor& given_tests = call.tensor(1);
  const bool invert = call.flag(3);
  const ScalarType dtype = at::native::result_type(at::TensorList{given_elements, given_tests});
  const int64_t count = given_tests.numel();
  if (given_elements.scalar_type() == at::kBool || given_tests.scalar_type() == at::kBool ||
      given_elements.numel() == 0 || count == 0 || (given_tests.dim() == 0 && given_tests.scalar_type() != dtype))
    return false;
  if (count > kMostTestElements && given_elements.numel() > kMostSearched && may_prefer_fallback()) return false;
  const Tensor elements = converted(call.name, given_elements, dtype);
  const Tensor test_elements = contiguous(call.name, given_tests, dtype);
  if (count > kMostTestElements) {
    const Tensor found = is_among_sorted(call.name, elements, test_elements.view(-1));
    return call.returns(contiguous(call.name, invert ? found.logical_not() : found, at::kBool));
  }
  // The test elements lie along a new first dimension, which is reduced.
  at::DimVector sizes(elements.dim() + 1, 1);
  sizes[0] = count;
  const Tensor tests = reshaped(test_elements, sizes);
  std::ranges::copy(elements.sizes(), sizes.begin() + 1);
  Tensor out = empty(elements.sizes(), at::kBool);
  Expression e(call.name, sizes, dtype);
  const Term answer = apply(invert ? Formula::Ne : Formula::Eq, e.load(elements), e.load(tests));
  e.reduce(out, invert ? ReduceOp::Min : ReduceOp::Max, e.cast(answer, at::kBool));
  e.record();
  return call.returns(std::move(out));
});

const Native isin_number("isin.Tensor_Scalar", [](Call& call) {
  const Tensor& elements = call.tensor(0);
  const c10::Scalar test_element = call.scalar(1);
  const bool invert = call.flag(3);
  if (elements.scalar_type() == at::kBool || test_element.isBoolean() || test_element.isComplex()) return false;
  return call.returns(contiguous(call.name, invert ? elements.ne(test_element) : elements.eq(test_element), at::kBool));
});

}  // namespace
}  // namespace singa::aten
