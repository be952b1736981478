// What a call will return is only ever taken from a run of the real kernel on the same layouts. A small call is tried
// on zeros. A large one runs at once the first time, and is remembered.
//
// The answer holds for other data only if the results' shapes do not depend on data. The evidence for that is that the
// op's Meta kernel works, which is tried once for each kind of call. The Meta kernel's own answer is not used, because
// it may have other shapes, strides or checks than the CPU's kernel.
#include "aten/fallback/prediction.h"

#include <ATen/record_function.h>

#include <unordered_map>

#include "aten/device.h"
#include "aten/fallback/fallback.h"
#include "graph/runtime/caches.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::aten {
namespace {

using Answer = std::shared_ptr<const Prediction>;

// Up to this many elements in all arguments, a trial costs less than the flush that it avoids.
constexpr int64_t kSmallElements = 1 << 16;
// The first call of a kind waits for its Meta kernel anyway, so it is tried up to this size, with its results.
constexpr int64_t kMostFirstTrialElements = 1 << 24;
constexpr int64_t kMostBytes = 4 << 20;
constexpr int64_t kBytesPerEntry = 256;  // apart from its key and its layouts

struct Known {
  Answer answer;
  CachedBytes counted;
};

struct Answers {
  std::unordered_map<std::string, Known> by_signature;
  std::unordered_map<std::string, CachedBytes> static_kinds;  // those whose Meta kernel has worked
};

Answers& answers = never_destroyed<Answers>();
std::mutex& answers_mutex = fork_safe_mutex<Answers>();  // never held across a kernel, which may need the GIL

const OnEmptyCache forgets_answers(Cache::Fallbacks, [] {
  std::lock_guard lock(answers_mutex);
  answers = {};
});

void remember(std::string signature, const Answer& answer) {
  const int64_t bytes = kBytesPerEntry + signature.size() + (answer ? answer->layouts.size() * sizeof(Layout) : 0);
  std::lock_guard lock(answers_mutex);
  if (cached_bytes(Cache::Fallbacks) > kMostBytes) answers = {};
  answers.by_signature.try_emplace(std::move(signature), Known{answer, {Cache::Fallbacks, bytes}});
}

// The kind is the op, its dtypes and ranks, and its flags. The signature is everything but data.
struct Keys {
  explicit Keys(const CapturedCall& call) {
    put(kind, &call.op.schema());
    put(kind, c10::get_default_dtype_as_scalartype());
    for (const c10::IValue& value : call.pattern.values()) add(value);
    for (int number : call.pattern.numbers()) put(signature, number);
    const bool aliased = call.block_bytes.size() < call.arguments.size();
    for (const auto& [layout, block, read, written] : call.arguments) {
      put(kind, layout.dtype);
      put(kind, layout.sizes.size());
      put(signature, layout.conjugate + 2 * layout.negative + 4 * block);
      if (aliased) put(signature, layout.offset);
      for (int64_t size : layout.sizes) put(signature, size);
      for (int64_t stride : layout.strides) put(signature, stride);
    }
    signature += kind;
  }

  template <class T>
  static void put(std::string& key, T value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void add(const c10::IValue& value) {
    kind += value.isNone()     ? 'n'
            : value.isInt()    ? 'i'
            : value.isDouble() ? 'd'
            : value.isBool()   ? "ft"[value.toBool()]
                               : '.';
    if (value.isInt()) {
      put(signature, value.toInt());
    } else if (value.isDouble()) {
      put(signature, value.toDouble());
    } else if (value.isList()) {
      put(signature, value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) add(item);
    } else if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      kind += tensor.defined() ? 'T' : 'u';
      if (!tensor.defined() || ValuePattern::is_placeholder(tensor)) return;
      put(kind, tensor.scalar_type());
      put(kind, tensor.unsafeGetTensorImpl()->is_wrapped_number());
      signature.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.element_size());
    } else if (!value.isNone() && !value.isBool()) {
      signature += c10::str(value, '\0');
    }
  }

  std::string kind, signature;
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

Answer describe(const CapturedCall::Run& run) {
  auto prediction = std::make_shared<Prediction>();
  for (const Tensor& argument : run.arguments) prediction->layouts.emplace_back(argument);
  bool plain = true;
  for (const c10::IValue& result : run.results) {
    if (!result.isTensor() && !result.isTensorList() && !result.isNone()) return nullptr;
    prediction->results.push(result, [&](const Tensor& tensor) -> int {
      const auto same =
          std::ranges::find_if(run.arguments, [&](const Tensor& argument) { return argument.is_same(tensor); });
      if (same != run.arguments.end()) return same - run.arguments.begin();
      plain &= tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
      if (plain) prediction->layouts.emplace_back(tensor);
      return prediction->layouts.size() - 1;
    });
  }
  return plain ? prediction : nullptr;
}

Answer ask(const CapturedCall& call, c10::Device device) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  const at::DisableRecordFunctionGuard unprofiled;
  std::vector<c10::Storage> storages;
  for (int64_t bytes : call.block_bytes) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), size_t{0}, c10::GetAllocator(device.type()), true);
    if (device.is_cpu()) {
      void* zeros = std::calloc(bytes, 1);  // the pages of a large block cost nothing until touched
      if (!zeros) return nullptr;
      storage.set_data_ptr_noswap({zeros, zeros, std::free, device});
    }
    storage.set_nbytes(bytes);
    storages.push_back(std::move(storage));
  }
  try {
    return describe(call.run(storages, device));
  } catch (const std::exception&) {
    if (device.is_meta() && !interpreter().clear_error()) throw;
    return nullptr;
  }
}

int64_t elements_of(std::span<const Layout> layouts) {
  int64_t elements = 0;
  for (const Layout& layout : layouts) elements += layout.numel();
  return elements;
}

enum class Source { None, Trial, FirstRun };

// Where the answer for a new signature can come from.
Source source_for(const CapturedCall& call, const std::string& kind) {
  int64_t elements = 0;
  for (const CapturedCall::Argument& argument : call.arguments) elements += argument.layout.numel();
  std::unique_lock lock(answers_mutex);
  if (answers.static_kinds.contains(kind)) return elements <= kSmallElements ? Source::Trial : Source::FirstRun;
  lock.unlock();
  const Answer meta = ask(call, c10::kMeta);
  if (!meta) return Source::None;
  if (elements_of(meta->layouts) > kMostFirstTrialElements) return Source::FirstRun;
  lock.lock();
  answers.static_kinds.try_emplace(kind, Cache::Fallbacks, kBytesPerEntry + kind.size());
  return Source::Trial;
}

// Goes by the op's tag, because a setting can make the Meta kernel of such an op work by assuming something of the
// data.
bool has_dynamic_shape(const CapturedCall& call) {
  if (!call.op.hasTag(at::Tag::dynamic_output_shape)) return false;
  const std::string& name = call.op.schema().name();
  if (name == "aten::repeat_interleave") return false;  // its Meta kernel works only if it is given the size
  const auto is_mask = [](const CapturedCall::Argument& a) {
    return a.layout.dtype == at::kBool || a.layout.dtype == at::kByte;
  };
  return name != "aten::index" || std::ranges::any_of(call.arguments, is_mask);
}

// Whether the call promotes integers to the default dtype, which is a global and may have changed by the flush.
bool uses_default_dtype(const CapturedCall& call, const Prediction& prediction) {
  const auto is_inexact = [](ScalarType dtype) { return !c10::isIntegralType(dtype, true); };
  bool reads_integers = false;
  for (const CapturedCall::Argument& argument : call.arguments) {
    if (!argument.read) continue;
    if (is_inexact(argument.layout.dtype)) return false;
    reads_integers = true;
  }
  if (!reads_integers && !call.arguments.empty()) return false;  // an out= argument gives the dtype
  const auto is_fraction = [&](const c10::IValue& value) {
    return value.isDouble() || value.isComplexDouble() ||
           (value.isTensor() && value.toTensor().defined() && is_inexact(value.toTensor().scalar_type()));
  };
  return std::ranges::any_of(call.pattern.values(), is_fraction) ||
         std::ranges::any_of(prediction.layouts, is_inexact, &Layout::dtype);
}

Answer if_usable(const CapturedCall& call, Answer answer) {
  return answer && !uses_default_dtype(call, *answer) ? answer : nullptr;
}

// LAPACK counts pivots from one, so a trial on zeros would make it write out of bounds.
bool takes_pivots(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), [](const c10::Argument& argument) {
    return !argument.is_out() && argument.name().ends_with("pivots");
  });
}

}  // namespace

Answer Predictor::predict() {
  // Other libraries' kernels may have effects that a trial would repeat, or may call back into singa.
  if (!call_.op.schema().name().starts_with("aten::") || call_.has_host_arrays ||
      call_.op.hasTag(at::Tag::data_dependent_output) || has_dynamic_shape(call_) || takes_pivots(call_.op.schema()))
    return nullptr;
  Keys keys(call_);
  {
    std::lock_guard lock(answers_mutex);
    const auto found = answers.by_signature.find(keys.signature);
    if (found != answers.by_signature.end()) return found->second.answer;
  }
  const Source source = source_for(call_, keys.kind);
  if (source == Source::FirstRun) {
    signature_to_learn_ = std::move(keys.signature);
    return nullptr;
  }
  const Answer answer = source == Source::Trial ? if_usable(call_, ask(call_, c10::kCPU)) : nullptr;
  remember(std::move(keys.signature), answer);
  return answer;
}

void Predictor::learn(const CapturedCall::Run& run) {
  if (!signature_to_learn_.empty()) remember(std::exchange(signature_to_learn_, {}), if_usable(call_, describe(run)));
}

}  // namespace singa::aten
