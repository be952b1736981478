// The tapes of one compiled graph. A call with the key of an earlier one replays its tape, and dispatches no op.
#pragma once

#include <list>

#include "aten/tensors.h"

namespace singa::aten {

// Tensors, numbers and None. A string stands for anything else.
using Values = std::vector<c10::IValue>;

class Replays {
 public:
  // `absolute` says that the graph names offsets into its inputs' storages, as as_strided can. A graph that
  // `stands_alone` is long enough that its tapes should be windows; see graph/runtime/tape_window.h.
  Replays(bool absolute, bool stands_alone);
  Replays(const Replays&) = delete;
  ~Replays();

  // Drops the tapes of every graph.
  static void forget_all();

  // Empty if no tape fits these inputs.
  std::optional<Values> replay(const Values& inputs);
  // Calls `run`, which must depend on nothing but the inputs, and keeps its tape if it has one.
  void capture(const Values& inputs, const std::function<Values()>& run);

 private:
  struct Entry;

  const bool absolute_, stands_alone_;
  std::list<std::shared_ptr<const Entry>> entries_;  // the most recent first
};

// Returns a key that is equal for two calls only if their tensors have the same contents and layouts.
std::vector<int64_t> stamp_of(const std::vector<Tensor>& tensors);

}  // namespace singa::aten
