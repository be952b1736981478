// The element types: how each is stored, and how it converts from and to its compute type, as PyTorch's CPU does.
#pragma once

#include "graph/ir/dtype.h"
#include "graph/math/scalar_math.h"

namespace singa::elements {

template <class S, class L>
struct Plain {
  using Stored = S;
  using Computed = L;
  SINGA_INLINE static L widen(S x) { return x; }
  template <class T>
  SINGA_INLINE static S narrow(T x) {
    if constexpr (std::is_floating_point_v<T> && sizeof(S) < sizeof(int32_t)) {
      return static_cast<S>(static_cast<std::conditional_t<std::is_signed_v<S>, int32_t, int64_t>>(x));
    } else {
      return static_cast<S>(x);
    }
  }
};

struct Boolean : Plain<uint8_t, float> {
  SINGA_INLINE static float widen(uint8_t x) { return x ? 1.f : 0.f; }
  SINGA_INLINE static uint8_t narrow(auto x) { return x != 0; }
};

struct Half : Plain<uint16_t, float> {
  SINGA_INLINE static float widen(uint16_t x) { return math::half_to_float(x); }
  SINGA_INLINE static uint16_t narrow(auto x) { return math::float_to_half(static_cast<float>(x)); }
};

struct BFloat : Plain<uint16_t, float> {
  SINGA_INLINE static float widen(uint16_t x) { return math::bfloat_to_float(x); }
  SINGA_INLINE static uint16_t narrow(auto x) { return math::float_to_bfloat(static_cast<float>(x)); }
};

using Float = Plain<float, float>;
using Double = Plain<double, double>;

// For the dtypes whose every value is a float.
template <class Body>
SINGA_INLINE auto with_widened(DType dtype, const Body& body) {
  return dtype == DType::F16    ? body(Half{})
         : dtype == DType::BF16 ? body(BFloat{})
         : dtype == DType::I8   ? body(Plain<int8_t, float>{})
         : dtype == DType::U8   ? body(Plain<uint8_t, float>{})
                                : body(Float{});
}

template <class Body>
SINGA_INLINE auto with_element(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::Bool:
      return body(Boolean{});
    case DType::U8:
      return body(Plain<uint8_t, int64_t>{});
    case DType::I8:
      return body(Plain<int8_t, int64_t>{});
    case DType::I16:
      return body(Plain<int16_t, int64_t>{});
    case DType::I32:
      return body(Plain<int32_t, int64_t>{});
    case DType::I64:
      return body(Plain<int64_t, int64_t>{});
    case DType::F16:
      return body(Half{});
    case DType::BF16:
      return body(BFloat{});
    case DType::F32:
      return body(Float{});
    default:
      return body(Double{});
  }
}

}  // namespace singa::elements
