// The results of elementwise ops, with the sizes and the strides that eager's TensorIterator gives them.
// An undefined input stands for a number, and at least one must be defined.
#pragma once

#include "aten/tensors.h"

namespace singa::aten {

Tensor empty_beside(const TensorRefs& inputs, ScalarType dtype);

// For an op that was given its output: checks that for overlaps, and resizes it.
void prepare_output(const TensorRefs& inputs, const Tensor& out);

}  // namespace singa::aten
