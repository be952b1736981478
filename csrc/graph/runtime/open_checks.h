// Checks of indices that a GPU has been given, and whose outcome the host has not asked for, because asking would wait.
//
// The executor goes on as if they had passed, and notes which of them each value depends on. A kernel that would
// overwrite a value which must outlast a failure is guarded: the GPU leaves it out if one of its checks has failed.
// To *settle* the checks is to wait for them, and to mark what a failure would have marked had it been known at once.
// The open checks all belong to one flush. Everything here needs the executing lock, unless it says otherwise.
#pragma once

#include "graph/runtime/executor.h"

namespace singa::open_checks {

// The checks that a value depends on, and those among them whose failure would leave its block without a value.
struct Dependence {
  CheckSet all = 0, lost = 0;
};

// For each check, its failure or null.
class Verdict {
 public:
  FailureRef earliest_of(CheckSet checks) const;

  std::array<FailureRef, kMostOpenChecks> failures;
  CheckSet failed = 0;
};

bool any();
bool is_full();
// The number that the next check will have, and its opening once it has been launched.
int next_number();
void open(const char* name, uint64_t sequence, std::thread::id thread);

// The checks of nodes after this one, and those of a thread's nodes before it.
CheckSet after(uint64_t sequence);
CheckSet before(uint64_t sequence, std::thread::id thread);
// A failure of these costs some tensor an update, which any thread's read must raise.
void note_guarded(CheckSet checks);

// A batch takes over its blocks' dependences while it runs, and then gives them back.
Dependence take(const Block* block);
void give(const BlockRef& block, Dependence dependence);

// For the flush that is running. It marks the blocks that no batch has taken over.
Verdict settle(Outcome& outcome) noexcept;

// The flush has ended, so its checks' failures are for a later caller to raise.
void end_flush();
// These two need no lock.
bool are_of_ended_flush();
bool have_unraised_failure();
// Settles the checks of a flush that has ended.
void settle_ended() noexcept;
FailureRef take_unraised_failure(bool of_any_thread);

}  // namespace singa::open_checks
