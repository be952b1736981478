// The epilogue of most layers of a convolutional network in inference, as one loop: batch norm, a residual and a cheap
// activation, each of which may be missing. After a shallow product, the register machine would take as long as that.
#pragma once

#include <optional>

#include "cpu/kernels/kernels.h"

namespace singa::cpu::SINGA_ISA {

class UsualEpilogue {
 public:
  // Empty for any other program.
  static std::optional<UsualEpilogue> of(const Task& task);

  void run(const Arguments& arguments, Range rows, Range columns) const { (this->*loop_)(arguments, rows, columns); }

 private:
  enum class Activation { None, Relu, Clamp, Hardswish };

  template <bool kNormalizes, bool kAdds, Activation kActivation>
  void loop(const Arguments& arguments, Range rows, Range columns) const;

  void (UsualEpilogue::*loop_)(const Arguments&, Range, Range) const = nullptr;
  int64_t stride_ = 0, residual_stride_ = 0;
  int norm_[3] = {-1, -1, -1}, residual_ = -1;  // inputs
  int bounds_[2] = {};                          // scalars
};

}  // namespace singa::cpu::SINGA_ISA
