// Ops that fill a tensor with a number, or with a range of numbers.
#include <ATen/MemoryOverlap.h>

#include "aten/native.h"

namespace singa::aten {
namespace {

const Native fill("fill_.Scalar zero_", [](Call& call) {
  const Tensor& self = call.tensor(0);
  const c10::Scalar value = call.size() > 1 ? call.scalar(1) : 0;
  if (!fits(value, self.scalar_type())) return false;
  // Filling an expanded tensor is allowed: each element that it repeats is filled once.
  at::DimVector sizes(self.sizes());
  for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = self.stride(d) == 0 ? std::min<int64_t>(sizes[d], 1) : sizes[d];
  record_fill(call.name, self.sizes() == IntArrayRef(sizes) ? self : self.as_strided(sizes, self.strides()), value);
  return call.returns(self);
});

const Native fill_with_tensor(
    "fill_.Tensor",
    [](Call& call) {
      const Tensor& self = call.tensor(0);
      const Tensor& value = call.tensor(1);
      if (value.dim() != 0 || at::has_internal_overlap(self) == at::MemOverlap::Yes) return false;
      value.is_cpu() ? self.fill_(value.item()) : self.copy_(value);
      return call.returns(self);
    },
    Accepts::HostScalars);

// Whether the number is an integer that a double holds exactly, as it does the difference of two such.
bool is_exact_integer(const c10::IValue& number) {
  constexpr int64_t kExact = int64_t{1} << 52;
  if (number.isDouble())
    return std::abs(number.toDouble()) < kExact && std::trunc(number.toDouble()) == number.toDouble();
  return number.isInt() && number.toInt() > -kExact && number.toInt() < kExact;
}

// start + step * position, in double. The CPU rounds in steps that depend on its vector width, and so may differ by a
// unit in the last place.
bool record_real_range(Call& call, double start, double end, double step, const Tensor& out) {
  constexpr double kMostElements = 1 << 24;
  const double count = std::ceil((end - start) / step);
  if (!out.is_floating_point() || !(count > 0 && count <= kMostElements) || !std::isfinite(step)) return false;
  resize_tensor(out, {static_cast<int64_t>(count)}, std::nullopt);
  Expression e(call.name, out.sizes(), at::kDouble);
  e.store(out, e.load(iota(call.name, out.numel())) * step + start);
  e.record();
  return call.returns(out);
}

const Native arange("arange.start_out", [](Call& call) {
  const c10::IValue& given_start = call[0];
  const c10::IValue& given_end = call[1];
  const c10::IValue& given_step = call[2];
  const Tensor& out = call.tensor(3);
  if (out.numel() != 0 || out.scalar_type() == at::kBool) return false;
  if (!is_exact_integer(given_start) || !is_exact_integer(given_end) || !is_exact_integer(given_step)) {
    const auto is_real = [](const c10::IValue& number) { return number.isDouble() || is_exact_integer(number); };
    return is_real(given_start) && is_real(given_end) && is_real(given_step) &&
           record_real_range(call, call.scalar(0).toDouble(), call.scalar(1).toDouble(), call.scalar(2).toDouble(),
                             out);
  }
  const int64_t start = given_start.toScalar().toLong();
  const int64_t span = given_end.toScalar().toLong() - start;
  const int64_t step = given_step.toScalar().toLong();
  if (step == 0 || (span != 0 && (span > 0) != (step > 0))) return false;
  resize_tensor(out, {ceil_div(std::abs(span), std::abs(step))}, std::nullopt);
  // The table of positions is int64, so a long result of a narrower type is made piece by piece.
  constexpr int64_t kLeastPiece = 1 << 22;
  constexpr int64_t kMostPieces = 1024;
  const int64_t count = out.numel();
  const int64_t piece =
      out.element_size() == sizeof(int64_t) ? count : std::min(count, std::max(kLeastPiece, count / kMostPieces));
  const Tensor positions = iota(call.name, piece);
  for (int64_t first = 0; first < count; first += piece) {
    const int64_t size = std::min(piece, count - first);
    Expression e(call.name, {size}, at::kLong);
    const Term position = e.load(size == piece ? positions : positions.narrow(0, 0, size));
    e.store(size == count ? out : out.narrow(0, first, size),
            apply(Formula::AddScaled, e.constant(start + first * step), position, e.constant(step)));
    e.record();
  }
  return call.returns(out);
});

}  // namespace
}  // namespace singa::aten
