// The lazy buffer: nodes wait here until a value is needed or a bound is reached. Windows of them leave earlier, and
// run while the rest is recorded; see windows.h and batch_queue.h.
//
// Recording and executing have separate locks, so threads keep recording during a flush. The
// executing lock is taken first. No deleter takes either.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "graph/runtime/host.h"
#include "graph/runtime/tape_window.h"
#include "graph/runtime/trace.h"

namespace singa {

struct Stats {
  int64_t ops_recorded = 0;
  int64_t kernels_launched = 0;
  int64_t windows = 0;
  int64_t plan_hits = 0;
  int64_t plan_misses = 0;
  std::map<std::string, int64_t, std::less<>> flushes;
  std::map<std::string, int64_t, std::less<>> fallbacks;
};

namespace buffer {

void connect(const Host& host);

// These flush, or may, and then raise the first error of the flushed nodes. If a signal's handler throws in a long
// flush, or the host has no memory to plan it, the rest of it stays pending.
void record(Node node);
void record_all(std::vector<Node> nodes);  // no flush comes between them
// Plays a tape as a window of its own, if one can be cut now; see tape_window.h.
void record_window(TapeWindow& window, const std::vector<Tape::Binding>& given);
void flush(const char* reason);         // leaves nothing pending
void synchronize(const char* reason);   // and waits for the engine to finish
void run_recorded(const char* reason);  // may leave saved activations unmade; handles no signal
// In inference on the CPU, makes the pending nodes a window. A tape's window lies between two such cuts, so its capture
// must too, to give the same bits.
void end_window();
// Around an optimizer's step. Its end is the preferred place to cut a long-running loop, so that its graphs repeat.
void begin_step();
void end_of_step();
// The block's memory, with all recorded writes done. Raises if its value could not be computed.
char* read(Block& block, const char* reason);
// As `read`, but if the last use of the block is in a window, the work after that window is left to the background.
char* read_from_window(Block& block, const char* reason);
// The caller has finished with what `read` gave it. Without this, the block is never packed as a weight.
inline void end_read(Block& block) { --block.outside_users; }
// The value of a pending int64, from a copy of only the nodes that it depends on; see dependency_slice.h. The buffer
// stays as it is. Empty if that cannot be done, and the caller must read it in the usual way.
std::optional<int64_t> read_ahead(const Operand& number);
// As `read`, with all recorded reads done too, so that the caller may write to it.
char* settle(Block& block, const char* reason);

// Memory for the host to fill with a block's first value, or null if a node has ever used the block.
char* claim_unused(Block& block);
// Takes the memory of a block that has been read, for the host to keep and change. Work that was left
// unmade gets a copy, if it needs one. Nothing else may use the block again. Only with the CPU engine.
Memory extract_memory(Block& block);
// What has been recorded is a forward pass, although gradients were off.
void expect_backward();
// The block's last storage is gone.
void release(BlockRef block);
// Whether reading the block would raise, as far as flushes so far have shown.
bool has_failed(Block& block);
// How many flushes have raised.
int64_t failure_count();

// Frees the caches and the pools' spare pages.
void empty_caches();

// Around a fork, so that the child finds no kernel half done. The first may wait, without the interpreter's lock.
void before_fork();
void after_fork();
bool is_forked_child();
// Before the process ends, so that no kernel is running then.
void stop_background();

Settings settings();
void configure(const Settings& settings);

// While a trace runs, each flush is described, with the line that `locate` gives. One runs at a time.
void start_trace(std::string (*locate)(), bool with_graphs);
std::vector<FlushTrace> stop_trace();

Stats stats();
void reset_stats();
void count_fallback(const char* name);

}  // namespace buffer
}  // namespace singa
