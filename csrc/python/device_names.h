#pragma once

namespace singa {

// From now on, PyTorch reads the device name "cuda" as singa, wherever it is given. Raises if it cannot be made to.
void read_cuda_as_singa();

}  // namespace singa
