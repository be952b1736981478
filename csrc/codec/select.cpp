// Picks what the sparse modes send. A plain C library, loaded with ctypes, so that it needs neither torch nor the
// device.
//
// One pass adds the gradient to the residual and collects every element above a cut. For top-k the
// cut is estimated from a sample, a little low, and the exact k are then found among the few collected.
// Magnitudes are compared by their bits, which puts infinities and NaNs above all numbers.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#if defined(__x86_64__)
#define SINGA_FOR_EACH_ISA __attribute__((target_clones("avx2", "default")))
#else
#define SINGA_FOR_EACH_ISA
#endif

namespace {

// Elements that are updated as vectors, and then searched only if one of them is above the cut.
constexpr int64_t kRun = 32;
// The sample is made large enough to hold about this many of the k largest, but no larger than this share.
constexpr int64_t kSampleHits = 128;
constexpr int64_t kLeastStride = 16;
// The cut is this many standard deviations too low, so that a second pass is rare.
constexpr double kMargin = 4;

int32_t magnitude(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }

struct Feedback {
  const float* gradient;
  float* residual;
  float* velocity;  // null without momentum correction
  int64_t count;
  float unscale, momentum;

  float step(int64_t i) const {
    return velocity ? momentum * velocity[i] + gradient[i] * unscale : gradient[i] * unscale;
  }
};

// Appends the positions whose magnitude is at least `cut`. With `update`, the gradient is added first.
SINGA_FOR_EACH_ISA void collect(const Feedback f, bool update, int32_t cut, std::vector<int64_t>& positions) {
  for (int64_t begin = 0; begin < f.count; begin += kRun) {
    const int64_t length = std::min(kRun, f.count - begin);
    float* __restrict residual = f.residual + begin;
    const float* __restrict gradient = f.gradient + begin;
    if (update && f.velocity) {
      float* __restrict velocity = f.velocity + begin;
      for (int64_t i = 0; i < length; ++i)
        residual[i] += velocity[i] = f.momentum * velocity[i] + gradient[i] * f.unscale;
    } else if (update) {
      for (int64_t i = 0; i < length; ++i) residual[i] += gradient[i] * f.unscale;
    }
    uint32_t hits = 0;
    for (int32_t i = 0; i < length; ++i) hits |= uint32_t{magnitude(residual[i]) >= cut} << i;
    for (; hits != 0; hits &= hits - 1) positions.push_back(begin + std::countr_zero(hits));
  }
}

int32_t nth_largest(std::vector<int32_t>& magnitudes, int64_t n) {
  std::nth_element(magnitudes.begin(), magnitudes.begin() + n - 1, magnitudes.end(), std::greater());
  return magnitudes[n - 1];
}

// Zero if the tensor is too small to sample.
int32_t estimate_cut(const Feedback& f, int64_t most) {
  const int64_t stride = std::max(kLeastStride, most / kSampleHits);
  const double hits = static_cast<double>(most) / stride;
  const auto rank = static_cast<int64_t>(hits + kMargin * std::sqrt(hits)) + 1;
  if (rank >= f.count / stride) return 0;
  std::vector<int32_t> sample;
  uint64_t jitter = 0;  // keeps the sample off any one column of a matrix
  for (int64_t begin = 0; begin + stride <= f.count; begin += stride) {
    jitter = jitter * 6364136223846793005u + 1442695040888963407u;
    const int64_t i = begin + (jitter >> 33) % stride;
    sample.push_back(magnitude(f.residual[i] + f.step(i)));
  }
  return nth_largest(sample, rank);
}

// Keeps the `most` largest, and of equal ones the first.
void keep_largest(const float* values, int64_t most, std::vector<int64_t>& positions) {
  std::vector<int32_t> magnitudes;
  magnitudes.reserve(positions.size());
  for (int64_t i : positions) magnitudes.push_back(magnitude(values[i]));
  const int32_t least = nth_largest(magnitudes, most);
  int64_t ties = std::count(magnitudes.begin(), magnitudes.begin() + most, least);
  std::erase_if(positions,
                [&](int64_t i) { return magnitude(values[i]) == least ? ties-- <= 0 : magnitude(values[i]) < least; });
}

}  // namespace

// Adds the gradient to the residual, and takes out of it the `most` largest elements that are not zero
// and are at least `threshold` in magnitude. Writes them in order, and returns how many, or -1 without memory.
extern "C" __attribute__((visibility("default"))) int64_t singa_select(const float* gradient, float* residual,
                                                                       float* velocity, int64_t count, float unscale,
                                                                       float momentum, float threshold, int64_t most,
                                                                       int64_t* positions, float* values) try {
  const Feedback f{gradient, residual, velocity, count, unscale, momentum};
  const int32_t floor = std::max(1, magnitude(threshold));
  const int32_t cut = most < count ? std::max(floor, estimate_cut(f, most)) : floor;
  std::vector<int64_t> found;
  collect(f, true, cut, found);
  if (cut > floor && std::ssize(found) < most) {
    found.clear();
    collect(f, false, floor, found);
  }
  if (std::ssize(found) > most) keep_largest(residual, most, found);
  for (int64_t i : found) {
    *positions++ = i;
    *values++ = residual[i];
    residual[i] = 0;
    if (velocity) velocity[i] = 0;
  }
  return std::ssize(found);
} catch (const std::bad_alloc&) {
  return -1;
}
