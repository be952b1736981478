#pragma once

#include "cpu/kernels/elementwise/machine.h"

namespace singa::cpu::SINGA_ISA {

// Empty unless the Reduce is the sum of a large matrix's rows or columns.
Kernel plain_sums_kernel(const Task& task);

}  // namespace singa::cpu::SINGA_ISA
