#include "cuda/triton.h"

#include <chrono>
#include <cstring>
#include <map>

#include "cuda/checks.h"
#include "cuda/stream.h"
#include "cuda/task_log.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/caches.h"
#include "graph/support/dims.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda {
namespace {

using Words = std::vector<int64_t>;

// Programs with ever new shapes would otherwise grow the cache for ever.
constexpr int64_t kMostLoweredBytes = 16 << 20;

// Numbers the task's scalars from zero, so that like tasks are equal. Returns their numbers in the batch.
std::vector<int> renumber_scalars(Task& task) {
  std::vector<int> numbers;
  for (Instruction& step : task.operation.program) {
    if (step.kind == Instruction::Kind::Scalar) numbers.push_back(std::exchange(step.index, numbers.size()));
  }
  for (int i = 0; i < info(task.op()).scalars; ++i) numbers.push_back(task.first_scalar + i);
  return numbers;
}

// A recurrence's kernels do not depend on its lengths. Takes those out of the task, and returns its steps.
std::vector<Lowered::Step> take_steps(Task& task) {
  if (!task.operation.attributes.holds<Recurrence>()) return {};
  Recurrence rule = task.operation.attributes.as<Recurrence>();
  std::vector<Lowered::Step> steps;
  int64_t first_row = 0;
  for (int64_t rows : std::exchange(rule.batch_sizes, {}))
    steps.push_back({std::exchange(first_row, first_row + rows), rows});
  const bool is_backward = task.op() == Op::RecurrentGrad;
  if (rule.reversed != is_backward) std::ranges::reverse(steps);
  if (is_backward) steps.push_back({});  // for the first state
  for (size_t i = 1; i < steps.size(); ++i) std::copy_n(steps[i - 1].begin(), 2, steps[i].begin() + 2);
  task.operation.attributes = std::move(rule);
  task.sizes_vary = false;
  for (std::vector<Use>* uses : {&task.inputs, &task.outputs}) {
    for (Use& use : *uses)
      use.view = dense_view(use.view.dtype, {use.view.rank() > 1 ? use.view.sizes.back() : 1}, {0});
  }
  return steps;
}

// All that the lowering is told.
Words key_of(const Request& request, Policy policy) {
  const auto& [task, aliases, misaligned, its_policy] = request;
  Words key{static_cast<int64_t>(task.op()),
            policy.is_deterministic,
            policy.allows_vendor,
            task.epilogue_inputs,
            task.keeps_result,
            task.sizes_vary,
            std::ssize(task.inputs),
            std::ssize(task.outputs)};
  const auto list = [&](const auto& values) {
    key.push_back(std::ssize(values));
    key.insert(key.end(), values.begin(), values.end());
  };
  list(task.operation.attributes.words());
  list(aliases);
  list(misaligned);
  for (const std::vector<Use>* uses : {&task.inputs, &task.outputs}) {
    for (const Use& use : *uses) {
      key.insert(key.end(), {static_cast<int64_t>(use.view.dtype), use.view.indirect});
      list(use.view.sizes);
      list(use.view.strides);
    }
  }
  for (const Instruction& step : task.operation.program) list(step.words());
  return key;
}

struct Entry {
  std::shared_ptr<const Lowered> lowered;
  CachedBytes counted;
};

// Guarded by the executing lock. The second has the kernels that have been prepared since the last lowering.
std::map<Words, Entry>& cache = never_destroyed<std::map<Words, Entry>>();
auto& expected = never_destroyed<std::vector<std::weak_ptr<const Request>>>();

const OnEmptyCache empties_cache(Cache::GpuKernels, [] { cache.clear(); });

void expect(const std::shared_ptr<const Request>& request) {
  // Only those that have not run are still referred to.
  if (expected.size() == expected.capacity()) std::erase_if(expected, [](const auto& each) { return each.expired(); });
  expected.push_back(request);
}

void add_to_cache(Words key, Lowered lowered) {
  int64_t bytes = key.size() * sizeof(int64_t);
  for (const Lowered::Part& part : lowered.parts)
    bytes += sizeof part + part.launch.parameters.size() + part.gaps.size() * sizeof(Lowered::Gap);
  cache.emplace(std::move(key), Entry{std::make_shared<const Lowered>(std::move(lowered)), {Cache::GpuKernels, bytes}});
}

std::shared_ptr<const Lowered> lowered_for(const Request& request) {
  const Words key = key_of(request, request.policy);
  if (const auto found = cache.find(key); found != cache.end()) return found->second.lowered;
  if (cached_bytes(Cache::GpuKernels) >= kMostLoweredBytes) cache.clear();
  std::vector<Request> requests{request};
  std::map<Words, size_t> positions{{key, 0}};
  for (const std::weak_ptr<const Request>& each : std::exchange(expected, {})) {
    const std::shared_ptr<const Request> other = each.lock();
    if (!other) continue;
    Words its_key = key_of(*other, request.policy);
    if (!cache.contains(its_key) && positions.emplace(std::move(its_key), requests.size()).second)
      requests.push_back({other->task, other->aliases, other->misaligned, request.policy});
  }
  std::vector<std::optional<Lowered>> answers = lower(requests);
  for (const auto& [its_key, position] : positions) {
    if (answers.at(position)) add_to_cache(its_key, std::move(*answers[position]));
  }
  return cache.at(key).lowered;
}

class TritonKernel {
 public:
  TritonKernel(const Task& task, const InputAliases& aliases) {
    Request request{task, aliases, {}};
    scalar_numbers_ = renumber_scalars(request.task);
    steps_ = take_steps(request.task);
    // A guess, since a plan does not know where its blocks' first views begin.
    for (size_t i = 0; i < task.inputs.size() + task.outputs.size(); ++i) {
      const Use& use = i < task.inputs.size() ? task.inputs[i] : task.outputs[i - task.inputs.size()];
      if (use.view.byte_offset() % kVectorBytes != 0) request.misaligned.push_back(i);
    }
    request_ = std::make_shared<const Request>(std::move(request));
    until_first_run_ = {request_.get(), [kept = request_](const Request*) {}};
    expect(until_first_run_);
  }

  void operator()(const Arguments& arguments) {
    until_first_run_.reset();
    const size_t count = request_->task.inputs.size() + request_->task.outputs.size();
    Words misaligned;
    for (size_t i = 0; i < count; ++i) {
      if (reinterpret_cast<uintptr_t>(arguments.inputs[i]) % kVectorBytes != 0) misaligned.push_back(i);
    }
    const Policy policy = current_policy();
    const Lowered* lowered = &variant_for(policy, misaligned);
    // The vendor's kernels heed no guard.
    if (lowered->vendor && arguments.guard) lowered = &variant_for({policy.is_deterministic, false}, misaligned);
    if (lowered->vendor) buffer::count_fallback((std::string("vendor::") + info(request_->task.op()).name).c_str());
    std::vector<Scalar> scalars;
    for (int number : scalar_numbers_) scalars.push_back(arguments.scalars[number]);
    if (task_log) {
      for (int64_t bytes : lowered->scratch_bytes) task_log->back().scratch_bytes += bytes;
    }
    lowered->run({arguments.inputs, arguments.inputs + count}, scalars, guard_of(arguments), steps_);
  }

 private:
  const Lowered& variant_for(Policy policy, const Words& misaligned) {
    std::shared_ptr<const Lowered>& lowered = variants_[{policy, misaligned}];
    if (!lowered) lowered = lowered_for({request_->task, request_->aliases, misaligned, policy});
    return *lowered;
  }

  std::shared_ptr<const Request> request_, until_first_run_;
  std::vector<int> scalar_numbers_;
  std::vector<Lowered::Step> steps_;
  std::map<std::pair<Policy, Words>, std::shared_ptr<const Lowered>> variants_;
};

}  // namespace

void Lowered::run(std::vector<char*> operands, const std::vector<Scalar>& scalars, Guard guard,
                  std::span<const Step> steps) const {
  std::vector<Memory> scratch;
  for (int64_t bytes : scratch_bytes) operands.push_back(scratch.emplace_back(Memory::allocate(bytes)).data());
  if (vendor) call_vendor(vendor->task, operands, scalars, operands.at(vendor->operand), vendor->dtype);
  const auto run_part = [&](const Part& part, Grid grid, const Step& step) {
    std::vector<std::byte> parameters = part.launch.parameters;
    for (const Gap& gap : part.gaps) {
      const auto fill = [&](auto value) { std::memcpy(&parameters[gap.position], &value, sizeof value); };
      if (gap.kind == Gap::Kind::Address) fill(operands.at(gap.index) + gap.displacement);
      if (gap.kind == Gap::Kind::Scalar) fill(scalars.at(gap.index));
      if (gap.kind == Gap::Kind::ScalarAsFloat) fill(static_cast<float>(scalars.at(gap.index).real));
      if (gap.kind == Gap::Kind::FailedChecks) fill(guard.failed);
      if (gap.kind == Gap::Kind::GuardingChecks) fill(guard.checks);
      if (gap.kind == Gap::Kind::StepField) fill(step.at(gap.index));
    }
    launch(part.launch.function, grid, part.launch.threads, parameters);
  };
  for (const Part& part : parts) {
    if (part.members_in_row == 0) run_part(part, part.launch.grid, {});
    for (const Step& step : part.members_in_row == 0 ? std::span<const Step>() : steps) {
      Grid grid = part.launch.grid;
      grid[0] *= ceil_div(std::max(step[1], step[3]), part.members_in_row);
      run_part(part, grid, step);
    }
  }
}

Kernel triton_kernel(const Task& task, const InputAliases& aliases) { return TritonKernel(task, aliases); }

double seconds_of(const Lowered& lowered, const std::vector<char*>& operands, const std::vector<Scalar>& scalars) {
  constexpr int kRuns = 8;
  wait();
  const auto start = std::chrono::steady_clock::now();
  for (int run = 0; run < kRuns; ++run) {
    lowered.run(operands, scalars);
    submit();
  }
  wait();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kRuns;
}

}  // namespace singa::cuda
