#include "graph/runtime/open_checks.h"

#include <unordered_map>

#include "graph/runtime/batch_queue.h"
#include "graph/support/never_destroyed.h"

namespace singa::open_checks {
namespace {

struct OpenCheck {
  const char* name;
  uint64_t sequence;
  std::thread::id thread;
};

struct OpenChecks {
  std::array<OpenCheck, kMostOpenChecks> checks;
  int count = 0;
  CheckSet guarded = 0;
  // A weak reference keeps no memory alive, but keeps the address from being another block's.
  std::unordered_map<const Block*, std::pair<std::weak_ptr<Block>, Dependence>> blocks;
  Failures unraised;
  // For when there is no memory to describe a failure.
  const FailureRef undescribed =
      std::make_shared<const Failure>(Failure{Error(Error::Kind::Index, "an index is out of bounds"), 0, {}});
};
OpenChecks& opened = never_destroyed<OpenChecks>();
std::atomic<bool> flush_has_ended{false}, failure_is_unraised{false};

CheckSet checks_that(const auto& fits) {
  CheckSet found = 0;
  for (int number = 0; number < opened.count; ++number) found |= CheckSet{fits(opened.checks[number])} << number;
  return found;
}

Verdict ask_engine() noexcept {
  Verdict verdict;
  try {
    for (const auto& [number, error] : engine().finish_checks()) {
      const auto& [name, sequence, thread] = opened.checks[number];
      const Error named(error.kind, std::string(name) + ": " + error.what());
      verdict.failures[number] = std::make_shared<const Failure>(Failure{named, sequence, thread});
      verdict.failed |= CheckSet{1} << number;
    }
  } catch (const Error&) {
    // A failure of the GPU lasts, so the next read raises it.
  } catch (const std::bad_alloc&) {
    verdict.failures.fill(opened.undescribed);
    verdict.failed = ~CheckSet{0};
  }
  return verdict;
}

// Without `stale`, a block that has kept its value is left alone.
Verdict settle_into(Failures& failures, StaleBlocks* stale) noexcept {
  const Verdict verdict = ask_engine();
  for (int number = 0; number < opened.count; ++number) {
    if (verdict.failures[number]) failures.report(verdict.failures[number]);
  }
  if (const FailureRef skipped = verdict.earliest_of(opened.guarded)) failures.report_to_all(skipped);
  for (const auto& [address, entry] : opened.blocks) {
    const auto& [reference, dependence] = entry;
    const BlockRef block = dependence.all & verdict.failed ? reference.lock() : nullptr;
    if (!block) continue;
    try {
      if (dependence.lost & verdict.failed) {
        block->failure = verdict.earliest_of(dependence.lost);
      } else if (stale) {
        (*stale)[address] = {block, verdict.earliest_of(dependence.all)};
      }
    } catch (const std::bad_alloc&) {
      block->failure = verdict.earliest_of(dependence.all);
    }
  }
  opened.blocks.clear();
  opened.count = 0;
  opened.guarded = 0;
  flush_has_ended = false;
  return verdict;
}

}  // namespace

FailureRef Verdict::earliest_of(CheckSet checks) const {
  FailureRef first;
  for (checks &= failed; checks; checks &= checks - 1) first = earlier(first, failures[__builtin_ctzll(checks)]);
  return first;
}

bool any() { return opened.count > 0; }
bool is_full() { return opened.count == kMostOpenChecks; }
int next_number() { return opened.count; }

void open(const char* name, uint64_t sequence, std::thread::id thread) {
  opened.checks[opened.count++] = {name, sequence, thread};
}

CheckSet after(uint64_t sequence) {
  return checks_that([&](const OpenCheck& check) { return check.sequence > sequence; });
}

CheckSet before(uint64_t sequence, std::thread::id thread) {
  return checks_that([&](const OpenCheck& check) { return check.sequence < sequence && check.thread == thread; });
}

void note_guarded(CheckSet checks) { opened.guarded |= checks; }

Dependence take(const Block* block) {
  const auto found = opened.blocks.find(block);
  return found == opened.blocks.end() ? Dependence() : std::exchange(found->second.second, {});
}

void give(const BlockRef& block, Dependence dependence) { opened.blocks[block.get()] = {block, dependence}; }

Verdict settle(Outcome& outcome) noexcept {
  const Verdict verdict = settle_into(outcome.failures, &outcome.stale);
  for (const FailureRef& failure : verdict.failures) {
    if (failure) outcome.own_failures.report(failure);
  }
  return verdict;
}

void end_flush() { flush_has_ended = any(); }
bool are_of_ended_flush() { return flush_has_ended; }
bool have_unraised_failure() { return failure_is_unraised; }

void settle_ended() noexcept {
  if (!flush_has_ended || !settle_into(opened.unraised, nullptr).failed) return;
  failure_is_unraised = true;
  ++batch_queue::counts.failed_flushes;
}

FailureRef take_unraised_failure(bool of_any_thread) {
  if (!failure_is_unraised) return nullptr;
  failure_is_unraised = false;
  const Failures failures = std::exchange(opened.unraised, {});
  return of_any_thread ? failures.first() : failures.first_for(std::this_thread::get_id());
}

}  // namespace singa::open_checks
