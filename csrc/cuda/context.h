// The one GPU that the process drives, and the lock around all use of it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/launch.h"

namespace singa::cuda {

struct Gpu {
  std::string name;
  int capability, multiprocessors, shared_bytes;
  int64_t bytes;
};

// Runs a call that may wait, without the interpreter's lock.
inline void (*without_gil)(const std::function<void()>& blocking) = nullptr;

// Loads the driver. It throws the reason if there are none.
const std::vector<Gpu>& find_gpus(const std::string& library);
const std::vector<Gpu>& gpus();
void choose_gpu(int index);
int chosen_index();
const Gpu& chosen_gpu();

// Runs the body under the lock, with the GPU's primary context current. The body may call this again.
void with_context(const std::function<void()>& body);

// The compiled kernels of kernels/.
void set_own_kernels(std::string image);
// A kernel of any compiled module, which stays loaded.
Function load_function(const std::string& image, const std::string& name, int shared_bytes);

}  // namespace singa::cuda
