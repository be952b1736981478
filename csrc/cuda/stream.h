// The order of the GPU's work. Launches are held back, so that they can start as a graph (see graph_replay.h).
#pragma once

#include <functional>
#include <memory>

#include "cuda/pending_maps.h"

namespace singa::cuda {

void launch_when_needed(SmallMap map);
// Launches the pending Maps that must come before a launch which touches this memory.
void launch_conflicting(const Footprint& footprint);

// Runs the body with the context, after all that was launched before it has been started.
void in_order(const std::function<void()>& body);
void submit();
void keep_until_submitted(std::shared_ptr<void> owner);
void wait();

// The second waits for the launches before the latest call of the first, and for few others.
void mark();
void wait_for_mark();

// With those that are still held back.
int64_t launches_made();

}  // namespace singa::cuda
