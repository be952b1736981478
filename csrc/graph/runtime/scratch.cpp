#include "graph/runtime/scratch.h"

#include "graph/support/dims.h"

namespace singa {
namespace {

thread_local ScratchRange* current = nullptr;

}  // namespace

ScratchRange::ScratchRange(char* data, int64_t bytes) : data_(data), bytes_(bytes) { current = this; }
ScratchRange::~ScratchRange() { current = nullptr; }

Scratch::Scratch(int64_t bytes) {
  if (bytes == 0) return;
  ScratchRange* const range = current;
  const int64_t start = range ? range->used_ : 0;
  const int64_t end = start + round_up(bytes, kCacheLine);
  memory_ = range && end <= range->bytes_ ? Memory::borrow(range->data_ + start) : Memory::allocate(bytes);
  if (!range) return;
  range_ = range;
  start_ = start;
  range->used_ = end;
  range->needed_ = std::max(range->needed_, end);
}

}  // namespace singa
