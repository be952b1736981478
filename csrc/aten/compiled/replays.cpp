#include "aten/compiled/replays.h"

#include <c10/core/impl/COW.h>
#include <c10/util/flat_hash_map.h>

#include <bit>
#include <unordered_set>

#include "aten/generator.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/caches.h"
#include "graph/runtime/tape.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

// A graph with dynamic shapes keeps its latest tapes: this many, and fewer if they are long.
constexpr size_t kMostTapes = 64;
constexpr size_t kMostNodes = 16384;
constexpr int64_t kBytesPerNode = 1024;
// A tape is replayed on inputs that lie elsewhere in their blocks only by a multiple of this, the largest item size.
constexpr int64_t kShiftUnit = 16;

bool is_plain(const Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python) &&
         !c10::impl::cow::is_cow_data_ptr(tensor.storage().data_ptr());
}

void append_layout(std::vector<int64_t>& words, const Layout& layout) {
  words.push_back(std::ssize(layout.sizes) << 16 | static_cast<int>(layout.dtype) << 2 | layout.conjugate << 1 |
                  int{layout.negative});
  words.insert(words.end(), layout.sizes.begin(), layout.sizes.end());
  words.insert(words.end(), layout.strides.begin(), layout.strides.end());
}

// The distinct blocks of some tensors, in order.
struct Blocks {
  struct Use {
    int tensor;          // the first tensor on the block
    int64_t origin;      // where that tensor begins, in bytes
    int64_t begin, end;  // the bytes that all tensors on the block span
  };

  // Returns the block's number, or -1 for a tensor with no elements.
  int add(BlockRef block, const Layout& layout, int tensor) {
    if (layout.numel() == 0) return -1;
    const View view = view_of(layout);
    const auto [entry, is_new] = numbers.emplace(block.get(), blocks.size());
    if (is_new) {
      blocks.push_back(std::move(block));
      uses.push_back({tensor, view.byte_offset(), INT64_MAX, 0});
    }
    Use& use = uses[entry->second];
    use.begin = std::min(use.begin, view.byte_offset());
    use.end = std::max(use.end, view.byte_end());
    return entry->second;
  }

  std::vector<BlockRef> blocks;
  std::vector<Use> uses;
  ska::flat_hash_map<const Block*, int> numbers;
};

// A model's kernels have pushed its hundreds of tensors out of the caches since the last call.
void prefetch_storages(const Values& inputs) {
  for (const c10::IValue& input : inputs) {
    if (input.isTensor() && input.toTensor().defined())
      __builtin_prefetch(input.toTensor().unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  }
}

// The key holds all that the recorders can see of the inputs, except where in its block each one lies. It is empty if
// no tape can take these inputs.
std::optional<std::vector<int64_t>> key_of(const Values& inputs, Blocks& blocks) {
  std::vector<int64_t> key;
  blocks.numbers.reserve(inputs.size());
  prefetch_storages(inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const c10::IValue& input = inputs[i];
    key.push_back(input.isTensor() ? 0 : input.isInt() ? 1 : input.isDouble() ? 2 : input.isBool() ? 3 : 4);
    if (input.isInt()) key.push_back(input.toInt());
    if (input.isDouble()) key.push_back(std::bit_cast<int64_t>(input.toDouble()));
    if (input.isBool()) key.push_back(input.toBool());
    if (input.isString()) return {};
    if (!input.isTensor()) continue;
    if (!is_plain(input.toTensor())) return {};
    auto [block, layout] = resolve(input.toTensor(), false);
    append_layout(key, layout);
    const int number = blocks.add(std::move(block), layout, i);
    if (number < 0) continue;
    const int64_t origin = blocks.uses[number].origin;
    const int64_t begin = layout.offset * c10::elementSize(layout.dtype);
    key.insert(key.end(), {number, begin - origin, origin % kShiftUnit});
  }
  return key;
}

std::mutex& mutex() { return fork_safe_mutex<Replays>(); }

std::unordered_set<Replays*>& all_graphs = never_destroyed<std::unordered_set<Replays*>>();

const OnEmptyCache drops_tapes(Cache::CompiledGraphs, Replays::forget_all);

}  // namespace

struct Replays::Entry {
  struct Source {
    int64_t origin, bytes;
    bool shifts;
  };

  struct Result {
    c10::IValue number;  // if it is no tensor
    std::optional<Layout> layout{};
    int block = -1;
  };

  bool fits(const Blocks& given) const {
    for (size_t b = 0; b < sources.size(); ++b) {
      const auto& [origin, bytes, shifts] = sources[b];
      if (!shifts && (given.uses[b].origin != origin || given.blocks[b]->bytes != bytes)) return false;
    }
    return true;
  }

  std::vector<int64_t> key;
  std::shared_ptr<const Tape> tape{};
  std::shared_ptr<TapeWindow> window{};
  std::vector<Source> sources{};        // one for each of the inputs' blocks
  std::vector<int64_t> result_bytes{};  // for each new block
  std::vector<Result> results{};
  CachedBytes counted{};
};

Replays::Replays(bool absolute, bool stands_alone) : absolute_(absolute), stands_alone_(stands_alone) {
  std::lock_guard lock(mutex());
  all_graphs.insert(this);
}

Replays::~Replays() {
  std::lock_guard lock(mutex());
  all_graphs.erase(this);
}

void Replays::forget_all() {
  std::list<std::shared_ptr<const Entry>> dropped;  // freeing them may need the GIL, so it follows the unlock
  std::lock_guard lock(mutex());
  for (Replays* graph : all_graphs) dropped.splice(dropped.end(), graph->entries_);
}

std::optional<Values> Replays::replay(const Values& inputs) {
  const Settings settings = buffer::settings();
  Blocks given;
  const auto key = settings.schedule == Schedule::Eager ? std::nullopt : key_of(inputs, given);
  if (!key) return {};
  std::unique_lock lock(mutex());
  const auto found = std::ranges::find_if(entries_, [&](const auto& e) { return e->key == *key && e->fits(given); });
  if (found == entries_.end()) return {};
  entries_.splice(entries_.begin(), entries_, found);
  const std::shared_ptr<const Entry> entry = entries_.front();
  lock.unlock();
  const auto falls_back = [](const Node& node) { return node.operation.op == Op::Fallback; };
  if (settings.strict && !entry->window && std::ranges::any_of(entry->tape->nodes(), falls_back)) return {};

  std::vector<Tape::Binding> bindings;
  bindings.reserve(given.blocks.size() + entry->result_bytes.size());
  for (size_t b = 0; b < given.blocks.size(); ++b)
    bindings.push_back({std::move(given.blocks[b]), given.uses[b].origin - entry->sources[b].origin});
  std::vector<Tensor> made;
  for (int64_t bytes : entry->result_bytes) {
    made.push_back(empty({bytes}, at::kByte));
    bindings.push_back({locate(made.back().storage().data()).block});
  }
  Values results;
  for (auto [number, layout, block] : entry->results) {
    if (block < 0) {
      results.push_back(layout ? empty_as(*layout) : number);
      continue;
    }
    // An input's storage may begin inside its block.
    const int sources = std::ssize(entry->sources);
    const Tensor& base = block < sources ? inputs[given.uses[block].tensor].toTensor() : made[block - sources];
    const int64_t start = block < sources ? locate(base.storage().data()).offset : 0;
    layout->offset += (bindings[block].shift - start) / static_cast<int64_t>(c10::elementSize(layout->dtype));
    results.push_back(alias_of(base, *layout));
  }

  if (entry->window) {
    buffer::record_window(*entry->window, bindings);
    return results;
  }
  if (stands_alone_) buffer::end_window();
  std::vector<Node> nodes = entry->tape->play(std::move(bindings));
  for (Node& node : nodes) {
    if (falls_back(node)) buffer::count_fallback(node.name);
    if (node.operation.op == Op::Uniform) node.scalars = reserve_uniform({}, node.outputs[0].view.distinct_bytes());
  }
  buffer::record_all(std::move(nodes));
  return results;
}

void Replays::capture(const Values& inputs, const std::function<Values()>& run) {
  Blocks blocks;
  const auto key = key_of(inputs, blocks);
  const std::vector<Blocks::Use> uses = blocks.uses;
  if (stands_alone_) buffer::end_window();
  std::optional<Capture> capture(std::in_place);
  const Values results = run();
  if (!key) return;

  Entry entry{*key};
  for (const c10::IValue& result : results) {
    if (result.isString() || (result.isTensor() && !is_plain(result.toTensor()))) return;
    if (!result.isTensor()) {
      entry.results.push_back({result});
      continue;
    }
    auto [block, layout] = resolve(result.toTensor(), false);
    entry.results.push_back({{}, layout, blocks.add(std::move(block), layout, -1)});
  }
  std::optional<Tape> tape = capture->finish(blocks.blocks, uses.size());
  capture.reset();
  if (!tape) return;
  for (size_t b = 0; b < blocks.blocks.size(); ++b) {
    const int64_t bytes = blocks.blocks[b]->bytes;
    if (b >= uses.size()) {
      entry.result_bytes.push_back(bytes);
      continue;
    }
    entry.sources.push_back({uses[b].origin, bytes, !absolute_ && tape->can_shift(b, uses[b].begin, uses[b].end)});
  }
  entry.tape = std::make_shared<const Tape>(std::move(*tape));
  if (stands_alone_) entry.window = TapeWindow::of(entry.tape, blocks.blocks.size());
  if (entry.window) buffer::end_window();
  const size_t nodes = entry.tape->nodes().size() * (entry.window ? 1 + TapeWindow::kMostKept : 1);
  entry.counted = {Cache::CompiledGraphs, static_cast<int64_t>(nodes) * kBytesPerNode};

  const size_t most = std::clamp<size_t>(kMostNodes / (entry.tape->nodes().size() + 1), 2, kMostTapes);
  std::list<std::shared_ptr<const Entry>> dropped;  // freeing them may need the GIL, so it follows the unlock
  std::lock_guard lock(mutex());
  entries_.push_front(std::make_shared<const Entry>(std::move(entry)));
  if (entries_.size() > most)
    dropped.splice(dropped.end(), entries_, std::next(entries_.begin(), most), entries_.end());
}

std::vector<int64_t> stamp_of(const std::vector<Tensor>& tensors) {
  static std::atomic<uint64_t> latest{0};
  std::vector<int64_t> words = {buffer::failure_count()};  // a failed flush may have skipped a write
  for (const Tensor& tensor : tensors) {
    const auto [block, layout] = resolve(tensor, false);
    append_layout(words, layout);
    if (block && (block->stamp == 0 || block->shares > 0)) block->stamp = ++latest;
    words.insert(words.end(), {layout.offset, block ? static_cast<int64_t>(block->stamp) : 0});
  }
  return words;
}

}  // namespace singa::aten
