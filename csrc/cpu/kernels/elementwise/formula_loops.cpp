// One vector loop for each row of the formula table and each compute type.
#include "cpu/kernels/elementwise/loops.h"
#include "graph/math/rare_math.h"

namespace singa::cpu::SINGA_ISA {
namespace {

template <class T>
constexpr bool kAny = true;
template <class T>
constexpr bool kReal = std::is_floating_point_v<T>;
template <class T>
constexpr bool kInteger = std::is_integral_v<T>;

#define SINGA_DEFINE(name, domain, formula)                                                           \
  struct name {                                                                                       \
    static constexpr bool kPrefetches = Formula::name < kFirstRareFormula;                            \
    template <class T>                                                                                \
    static constexpr bool kExists = k##domain<T>;                                                     \
    template <class T>                                                                                \
    SINGA_INLINE static T of(T a, [[maybe_unused]] T b, [[maybe_unused]] T c, [[maybe_unused]] T d) { \
      return formula;                                                                                 \
    }                                                                                                 \
  };
SINGA_ALL_FORMULAS(SINGA_DEFINE)
#undef SINGA_DEFINE

// `out` may be one of the arguments, but never overlaps one in any other way.
template <class F, class T>
void apply(void* out, const void* a, const void* b, const void* c, const void* d, int64_t count,
           const Prefetches* prefetches) {
  const auto run = [&](int64_t first, int64_t length) __attribute__((always_inline)) {
    const auto at = [&](const void* tile, int64_t i) { return (static_cast<const T*>(tile) + first)[i]; };
#pragma omp simd
    for (int64_t i = 0; i < length; ++i)
      (static_cast<T*>(out) + first)[i] = F::of(at(a, i), at(b, i), at(c, i), at(d, i));
  };
  int64_t done = 0;
  if (std::is_same_v<T, float> && F::kPrefetches && prefetches) {
    for (auto [first, second] = *prefetches; done + kLineFloats <= count; done += kLineFloats) {
      prefetch_far(first.data);
      first.data += first.pace;
      prefetch_far(second.data);
      second.data += second.pace;
      run(done, kLineFloats);
    }
  }
  run(done, count - done);
}

template <class F, class T, int quarters>
void apply_sine(void* out, const void* a, const void*, const void*, const void*, int64_t count, const Prefetches*) {
  const T* angles = static_cast<const T*>(a);
  int far = 0;
  for (int64_t i = 0; i < count; ++i) far |= !(std::fabs(angles[i]) <= math::kNearAngle);
  if (far) return apply<F, T>(out, a, a, a, a, count, nullptr);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = math::near_sine<quarters>(angles[i]);
}

// The forms without branches of the formulas that have one, and the arguments for which they hold.
template <class F>
struct Near {
  template <class T>
  SINGA_INLINE static bool holds(T a, T b) {
    if constexpr (std::is_same_v<F, Tan>) {
      return std::fabs(a) <= math::kNearAngle;
    } else {
      return math::has_near_quotient(a, b);
    }
  }

  template <class T>
  SINGA_INLINE static T of(T a, T b) {
    if constexpr (std::is_same_v<F, Tan>) {
      return math::near_sine<0>(a) / math::near_sine<1>(a);
    } else if constexpr (std::is_same_v<F, Fmod>) {
      return math::near_fmod(a, b);
    } else if constexpr (std::is_same_v<F, Remainder>) {
      return math::remainder(b, math::near_fmod(a, b));
    } else {
      return math::floor_divide<true>(a, b, math::near_fmod(a, b));
    }
  }
};

template <class F, class T>
void apply_near(void* out, const void* a, const void* b, const void*, const void*, int64_t count, const Prefetches*) {
  const T *first = static_cast<const T*>(a), *second = static_cast<const T*>(b);
  int far = 0;
  for (int64_t i = 0; i < count; ++i) far |= !Near<F>::holds(first[i], second[i]);
  if (far) return apply<F, T>(out, a, b, a, a, count, nullptr);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = Near<F>::of(first[i], second[i]);
}

template <class F, class T>
constexpr ApplyLoop loop_if_any() {
  constexpr bool divides = std::is_same_v<F, Fmod> || std::is_same_v<F, Remainder> || std::is_same_v<F, FloorDivide>;
  constexpr bool has_near_sine = std::is_same_v<T, float> || (std::is_same_v<T, double> && math::kVectorisesDoubles);
  if constexpr (has_near_sine && (std::is_same_v<F, Sin> || std::is_same_v<F, Cos>)) {
    return apply_sine<F, T, std::is_same_v<F, Cos>>;
  } else if constexpr ((has_near_sine && std::is_same_v<F, Tan>) || (divides && math::kVectorisesDoubles)) {
    return apply_near<F, T>;
  } else if constexpr (F::template kExists<T>) {
    return apply<F, T>;
  } else {
    return nullptr;
  }
}

template <class T>
constexpr ApplyLoop kLoops[] = {
#define SINGA_LOOP(name, domain, formula) loop_if_any<name, T>(),
    SINGA_ALL_FORMULAS(SINGA_LOOP)
#undef SINGA_LOOP
};

}  // namespace

ApplyLoop formula_loop(Formula formula, DType computed) {
  return with_compute_type(computed, [&]<class T>(T) { return kLoops<T>[static_cast<int>(formula)]; });
}

}  // namespace singa::cpu::SINGA_ISA
