// Checks indices and scales them, a thread for each. A wrong one becomes -1, which nothing follows.
#include "cuda/kernels/device.h"
#include "cuda/kernels/indexing/offsets.h"

namespace singa::cuda::offsets {

// Each search ends at the wrong index before, so together they read the indices once.
SINGA_DEVICE bool is_first_wrong(const Parameters& p, int64_t i) {
  while (--i >= 0) {
    if (p.is_wrong(p.indices[i])) return false;
  }
  return true;
}

SINGA_KERNEL(find_offsets, Parameters) {
  for_each_item(p.count, [&](int64_t i) {
    const int64_t index = p.indices[i];
    const bool wrong = p.is_wrong(index);
    if (wrong && is_first_wrong(p, i)) report_wrong_index(p.check, index);
    p.offsets[i] = wrong || p.is_ignored(index) ? -1 : (index < 0 ? index + p.rule.extent : index) * p.rule.stride;
  });
}

}  // namespace singa::cuda::offsets
