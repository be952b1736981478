// Two sources tell what a call will return. The op's Meta kernel proves that shapes do not depend
// on data, but is mostly slow Python, checks less than the CPU kernel, and sometimes describes
// other strides, dtypes or shapes. A trial of the CPU kernel on zeros is exact, and cheap when the
// tensors are small. So each kind of call gets both once. After that a small call gets a trial, and
// a large one gets Meta, if the two agreed. Answers are cached.
#include "aten/fallback/prediction.h"

#include <ATen/record_function.h>

#include "aten/device.h"
#include "aten/fallback/fallback.h"
#include "graph/fork.h"

namespace singa::aten {
namespace {

using Answer = std::shared_ptr<const Prediction>;

// Up to here a trial is about as quick as a Meta kernel in Python.
constexpr int64_t kSmallElements = 1 << 16;
// Beyond this, not even the first call of a kind is worth running twice.
constexpr int64_t kHugeElements = 1 << 24;
constexpr size_t kMaxAnswers = 2048;

struct Cache {
  std::unordered_map<std::string, Answer> answers;
  std::unordered_map<std::string, bool> meta_agrees;  // by kind; present once Meta has worked
};

Cache& cache = *new Cache;
std::mutex& mutex = fork_safe_mutex<Cache>();  // never held across a kernel, which may need the GIL

// The kind is the op, its dtypes and ranks, and its flags. The signature is everything but data.
struct Keys {
  explicit Keys(const FrozenCall& call) {
    put(kind, &call.op.schema());
    put(kind, call.default_dtype.toScalarType());
    for (const c10::IValue& value : call.skeleton.values()) add(value);
    for (int number : call.skeleton.numbers()) put(signature, number);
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
      if (!tensor.defined() || Skeleton::is_gap(tensor)) return;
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

Answer describe(const FrozenCall::Run& run) {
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

Answer ask(const FrozenCall& call, c10::Device device) {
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

bool agree(const Prediction& a, const Prediction& b) {
  const auto alike = [](const Layout& x, const Layout& y) { return x.dtype == y.dtype && x.sizes == y.sizes; };
  return a.results.numbers() == b.results.numbers() && std::ranges::equal(a.layouts, b.layouts, alike);
}

Answer work_out(const FrozenCall& call, const std::string& kind) {
  int64_t elements = 0;
  for (const FrozenCall::Argument& argument : call.arguments) elements += argument.layout.numel();
  std::unique_lock lock(mutex);
  const auto found = cache.meta_agrees.find(kind);
  const bool known = found != cache.meta_agrees.end(), agrees = known && found->second;
  lock.unlock();
  if (known && (elements <= kSmallElements || !agrees)) return ask(call, c10::kCPU);

  const Answer meta = ask(call, c10::kMeta);
  if (!meta || known) return meta;
  for (size_t i = call.arguments.size(); i < meta->layouts.size(); ++i) elements += meta->layouts[i].numel();
  if (elements > kHugeElements) return meta;
  const Answer trial = ask(call, c10::kCPU);
  lock.lock();
  if (cache.meta_agrees.size() >= kMaxAnswers) cache.meta_agrees.clear();
  if (trial) cache.meta_agrees[kind] = agree(*meta, *trial);
  return trial;
}

// LAPACK counts them from one, and a zero makes it write out of bounds.
bool takes_pivots(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), [](const c10::Argument& argument) {
    return !argument.is_out() && argument.name().ends_with("pivots");
  });
}

}  // namespace

Answer predict(const FrozenCall& call) {
  // Other libraries' kernels may have effects that a trial would repeat, or may call back into singa.
  if (!call.op.schema().name().starts_with("aten::") || call.has_host_arrays ||
      call.op.hasTag(at::Tag::data_dependent_output) || takes_pivots(call.op.schema()))
    return nullptr;
  Keys keys(call);
  {
    std::lock_guard lock(mutex);
    if (const auto found = cache.answers.find(keys.signature); found != cache.answers.end()) return found->second;
  }
  const Answer answer = work_out(call, keys.kind);
  std::lock_guard lock(mutex);
  if (cache.answers.size() >= kMaxAnswers) cache.answers.clear();
  return cache.answers[std::move(keys.signature)] = answer;
}

}  // namespace singa::aten
