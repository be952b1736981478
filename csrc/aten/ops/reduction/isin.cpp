#include "aten/native.h"

namespace singa::aten {
namespace {

// Each element is compared with each of the others. For more of them than this, the CPU's kernel is faster, as it
// sorts.
constexpr int64_t kMostTestElements = 16;

const Native isin("isin.Tensor_Tensor", [](Call& call) {
  const Tensor& elements = call.tensor(0);
  const Tensor& test_elements = call.tensor(1);
  const bool invert = call.flag(3);
  const ScalarType dtype = elements.scalar_type();
  const int64_t count = test_elements.numel();
  if (test_elements.scalar_type() != dtype || dtype == at::kBool || elements.numel() == 0 || count == 0 ||
      count > kMostTestElements || !test_elements.is_contiguous())
    return false;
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

}  // namespace
}  // namespace singa::aten
