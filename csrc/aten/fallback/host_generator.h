// Random ops that are given a CPU generator. They are an error, as on CUDA, until `accept_host_generators` is called.
#pragma once

#include "aten/torch_headers.h"

namespace singa::aten {

void accept_host_generators();
bool is_accepted_host_generator(const c10::IValue& value);

// Runs the op at once, on copies on the CPU, so that it draws the numbers that it would draw there.
void draw_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace singa::aten
