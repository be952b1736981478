#pragma once

#include <cfenv>

namespace singa {

// A thread's rounding mode and whether it flushes subnormal numbers. Work takes the mode of the thread that asked for
// it along, so that its result does not depend on which thread does it.
class FloatMode {
 public:
  FloatMode() { fegetmode(&mode_); }

  // Runs `work` in this mode.
  void run(const auto& work) const {
    struct Restorer {
      ~Restorer() { fesetmode(&own.mode_); }
      const FloatMode own;
    } restorer;
    fesetmode(&mode_);
    work();
  }

 private:
  femode_t mode_;
};

}  // namespace singa
