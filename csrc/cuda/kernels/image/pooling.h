// The parameters of pooling.cu.
#pragma once

#include "cuda/kernels/check.h"
#include "cuda/kernels/image.h"
#include "graph/runtime/node.h"

namespace singa::cuda::pool {

struct Parameters {
  Window window;
  Image large, small;
  int pack;
  const float* source;
  float* result;
  int64_t* indices;  // of the small image; null for an average
  Check check;       // of a gradient's indices
  // Large windows are cut into pieces. Each of these two is then a small image for each piece.
  int64_t pieces;
  float* piece_values;
  int64_t* piece_indices;
};

}  // namespace singa::cuda::pool
