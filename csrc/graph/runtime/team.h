// The threads that run kernels. One of them leads: it runs a plan's steps, and posts the parts of each parallel loop.
// Any thread of the team may take any part, and the leader takes those that are left, so no part may wait for another.
//
// The helpers are PyTorch's own OpenMP threads, which would spin in the way of any others. But those cannot work while
// their caller is elsewhere, so a flush that runs while Python records has a pool of our own.
#pragma once

#include <cstdint>

#include "graph/support/function_ref.h"

namespace singa::team {

// How many kernels may run at once, each as a part of one loop.
constexpr int kMostSideBySide = 8;

// Calls `body` with each number below `parts`. What a part throws is thrown when all have ended. Outside the next two
// functions, it opens an OpenMP region of its own. Inside a part, it runs on that part's thread alone.
void run_parts(int parts, FunctionRef<void(int)> body);
// The number of the part that the calling thread is running, or zero.
int current_part();
// How many loops the calling thread has posted.
uint64_t loops_posted();

// Runs `work` with OpenMP's threads standing by, in one parallel region.
void lead_openmp(FunctionRef<void()> work);
// Runs `work` with the pool's threads standing by.
void lead_pool(FunctionRef<void()> work);

// Gives the pool one thread fewer than this, for the caller is the last. The first of them calls `job` after each
// `wake_background`. If the system refuses threads, the pool stays smaller.
void size_pool(int threads, void (*job)() noexcept) noexcept;
void wake_background();
// Takes parts of the background job's loops for as long as `is_running`, which must end before that job returns.
void help_background(FunctionRef<bool()> is_running);

}  // namespace singa::team
