// Turns a task's program into the machine's code. A Reduce with too few jobs to fill the GPU is split: it stores
// partial totals, and a second Reduce reduces those.
#include <cstring>

#include "cuda/checks.h"
#include "cuda/kernels/elementwise/program_axes.h"
#include "cuda/kernels/host.h"
#include "cuda/stream.h"

namespace singa::cuda {
namespace program {
namespace {

// A block that needs more gets fewer threads, so that several blocks still share a multiprocessor.
constexpr int kSharedBytes = 48 << 10;

using Kind = Instruction::Kind;

DType total_of(DType dtype) { return compute_type(dtype) == DType::I64 ? DType::I64 : DType::F64; }

// The instructions that run for each element. Stores come last, because an output may share an input's memory.
std::vector<int> in_running_order(const Task& task) {
  std::vector<int> order;
  for (const bool last : {false, true}) {
    for (int i = 0; i < std::ssize(task.operation.program); ++i) {
      const Instruction& instruction = task.operation.program[i];
      const bool into_total = task.op() == Op::Reduce && instruction.reduces();
      if ((instruction.kind == Kind::Store && !into_total) == last) order.push_back(i);
    }
  }
  return order;
}

// The first slot of each instruction's values, or the slot of its total. Values that are dead give theirs up.
struct Slots {
  Slots(const Task& task, const std::vector<int>& order, int coordinates, int batch)
      : of(order.size()), count(coordinates) {
    const Program& program = task.operation.program;
    std::vector<int> last_use(program.size()), spare;
    for (int i : order) {
      last_use[i] = i;
      for (int a = 0; a < program[i].arity; ++a) last_use[program[i].arguments[a]] = i;
    }
    for (int i : order) {
      const auto release = [&](int value) {
        if (last_use[value] == i) {
          spare.push_back(of[value]);
          last_use[value] = -1;
        }
      };
      for (int a = 0; a < program[i].arity; ++a) release(program[i].arguments[a]);
      if (program[i].kind == Kind::Store) {
        if (task.op() == Op::Reduce && program[i].reduces()) of[i] = count++;
        continue;
      }
      if (spare.empty()) spare.push_back(std::exchange(count, count + batch));
      of[i] = spare.back();
      spare.pop_back();
      release(i);
    }
    if (count > std::numeric_limits<uint8_t>::max())
      throw Error(Error::Kind::NotImplemented, "the kernel needs more values at once than the GPU's machine holds");
  }

  std::vector<int> of;
  int count;
};

class ProgramKernel {
 public:
  ProgramKernel(const Task& task, bool may_wait) : task_(task), may_wait_(may_wait) {
    Axes axes(task);
    const std::vector<int> order = in_running_order(task);
    // One more coordinate, in case it is split.
    const Slots slots(task, order, axes.layout.rank + (task.op() == Op::Reduce), axes.batch);
    const int thread_bytes = slots.count * static_cast<int>(sizeof(uint64_t));
    while (threads_ > kWarpThreads && threads_ * thread_bytes > kSharedBytes) threads_ /= 2;
    axes.share_out(threads_);
    if (axes.layout.splits > 1) split(task, axes);
    layout_ = axes.layout;
    // One that waits may share its launch with larger ones.
    while (!may_wait && threads_ > kWarpThreads && threads_ / 2 >= layout_.jobs * layout_.team) threads_ /= 2;
    write_code(task, axes.all, order, slots);
    layout_.blocks = capped_blocks(ceil_div(layout_.jobs, threads_ / layout_.team));
    function_ = function(is_inline() ? "run_inline_programs" : "run_uploaded_program", threads_ * thread_bytes);
  }

  void operator()(const Arguments& arguments) const {
    const Memory partials = reduced_.empty() ? Memory() : Memory::allocate(reduced_.size() * partial_bytes());
    // The second pass's operands: the partial totals, and then the outputs.
    SmallVector<char*, 8> operands;
    for (size_t f = 0; f < reduced_.size(); ++f) operands.push_back(partials.data() + f * partial_bytes());
    for (int output : reduced_) operands.push_back(arguments.outputs[output]);

    std::vector<int64_t> entry(kLayoutWords + code_.size());
    Layout layout = layout_;
    layout.guard = guard_of(arguments);
    std::memcpy(entry.data(), &layout, sizeof layout);
    std::ranges::copy(code_, entry.begin() + kLayoutWords);
    fill_in(entry.data() + kLayoutWords, arguments, operands.begin());
    if (!is_inline()) {
      const Memory memory = uploaded(entry.data(), entry.size());
      launch(function_, layout_.blocks, threads_, UploadedProgram{as<int64_t>(memory.data())});
    } else if (may_wait_) {
      launch_when_needed({function_, threads_, layout_.blocks, std::move(entry), footprint_of(task_, arguments)});
    } else {
      InlinePrograms parameters{};
      std::ranges::copy(entry, parameters.words);
      launch(function_, layout_.blocks, threads_, parameters);
    }
    if (!second_pass_) return;
    Arguments second = arguments;
    second.inputs = operands.begin();
    second.outputs = operands.begin() + reduced_.size();
    second_pass_(second);
  }

 private:
  // A word of the code that differs from launch to launch.
  struct Blank {
    enum class Source { Input, Output, Partial, Float, Bits };

    size_t word;
    Source source;
    int index;
  };

  bool is_inline() const { return kLayoutWords + code_.size() <= kInlineWords; }
  int64_t partial_bytes() const { return layout_.jobs * sizeof(double); }

  // Adds the axis of the splits, gives the reduced outputs the strides of dense partial totals, and prepares the
  // pass from those to the real outputs.
  void split(const Task& task, Axes& axes) {
    Layout& layout = axes.layout;
    axes.all.push_back({layout.splits, Dims(axes.all[0].strides.size())});
    layout.jobs *= layout.splits;
    ++layout.rank;
    Task second{{Op::Reduce, {}, {}}, {}, {}};
    for (Instruction store : task.operation.program) {
      if (!store.reduces()) continue;
      View partial{total_of(store.dtype), {}, {}};
      View output{store.dtype, {}, {}};
      for (Axis& axis : std::span(axes.all).subspan(layout.reduced_rank)) {
        int64_t& stride = axis.strides[task.inputs.size() + store.index];
        output.strides.push_back(std::exchange(stride, product(partial.sizes)));
        partial.strides.push_back(stride);
        partial.sizes.push_back(axis.size);
      }
      output.sizes = partial.sizes;
      reduced_.push_back(store.index);
      Program& program = second.operation.program;
      store.index = static_cast<int32_t>(second.outputs.size());
      store.arguments[0] = static_cast<int16_t>(program.size());
      if (ReduceOp{store.function} == ReduceOp::Squares) store.function = static_cast<uint8_t>(ReduceOp::Sum);
      program.insert(program.end(), {{Kind::Load, partial.dtype, 0, 0, store.index}, store});
      second.inputs.push_back({-1, partial});
      second.outputs.push_back({-1, output});
    }
    second_pass_ = program_kernel(second);
  }

  void write_code(const Task& task, const std::vector<Axis>& axes, const std::vector<int>& order, const Slots& slots) {
    using Source = Blank::Source;
    const Program& program = task.operation.program;
    const auto add_step = [&](int i, Step::Kind kind, DType dtype, uint8_t function) {
      Step step{kind, dtype, function, static_cast<uint8_t>(slots.of[i]), {}};
      // A formula reads all four, whatever its arity.
      for (int a = 0; a < kMaxArguments && program[i].arity > 0; ++a)
        step.arguments[a] = static_cast<uint8_t>(slots.of[program[i].arguments[a < program[i].arity ? a : 0]]);
      code_.push_back(__builtin_bit_cast(int64_t, step));
    };
    const auto add_blank = [&](Source source, int index) {
      blanks_.push_back({code_.size(), source, index});
      code_.push_back(0);
    };
    const auto add_access = [&](int i, Step::Kind kind, DType dtype, Source source, int index) {
      add_step(i, kind, dtype, program[i].function);
      add_blank(source, index);
      const size_t operand = program[i].index + (source == Source::Input ? 0 : task.inputs.size());
      for (const Axis& axis : axes) code_.push_back(axis.strides[operand]);
    };

    for (const Axis& axis : axes) code_.push_back(axis.size);
    std::vector<int> totals;
    for (int i : order) {
      const auto& [kind, dtype, function, arity, index, arguments] = program[i];
      const DType argument_lane = arity > 0 ? compute_type(program[arguments[0]].dtype) : dtype;
      if (program[i].reads()) {
        add_access(i, kind == Kind::Load ? Step::Kind::Load : Step::Kind::Gather, dtype, Source::Input, index);
      } else if (kind == Kind::Scalar) {
        add_step(i, Step::Kind::Scalar, dtype, 0);
        add_blank(compute_type(dtype) == DType::F32 ? Source::Float : Source::Bits, index);
      } else if (kind == Kind::Cast) {
        add_step(i, Step::Kind::Cast, dtype, static_cast<uint8_t>(argument_lane));
      } else if (kind == Kind::Apply) {
        add_step(i, Step::Kind::Apply, dtype, function);
      } else if (task.op() == Op::Reduce && program[i].reduces()) {
        add_step(i, Step::Kind::ReduceOp, argument_lane, function);
        totals.push_back(i);
      } else {
        add_access(i, task.op() == Op::Scatter ? Step::Kind::Scatter : Step::Kind::Store, dtype, Source::Output, index);
      }
    }
    layout_.body_end = static_cast<int>(code_.size());
    for (int t = 0; t < std::ssize(totals); ++t) {
      const Instruction& store = program[totals[t]];
      if (second_pass_) {
        add_access(totals[t], Step::Kind::Finish, total_of(store.dtype), Source::Partial, t);
      } else {
        add_access(totals[t], Step::Kind::Finish, store.dtype, Source::Output, store.index);
      }
    }
    layout_.end = static_cast<int>(code_.size());
  }

  void fill_in(int64_t* code, const Arguments& arguments, char* const* partials) const {
    for (const auto& [word, source, index] : blanks_) {
      switch (source) {
        case Blank::Source::Input:
          code[word] = reinterpret_cast<int64_t>(arguments.inputs[index]);
          break;
        case Blank::Source::Output:
          code[word] = reinterpret_cast<int64_t>(arguments.outputs[index]);
          break;
        case Blank::Source::Partial:
          code[word] = reinterpret_cast<int64_t>(partials[index]);
          break;
        case Blank::Source::Float:
          code[word] = __builtin_bit_cast(uint32_t, static_cast<float>(arguments.scalars[index].real));
          break;
        case Blank::Source::Bits:
          code[word] = arguments.scalars[index].bits();
      }
    }
  }

  Task task_;
  bool may_wait_;
  Layout layout_;
  std::vector<int64_t> code_;
  std::vector<Blank> blanks_;
  Function function_;
  int threads_ = kBlockThreads;
  std::vector<int> reduced_;  // the outputs that the second pass stores, if there is one
  Kernel second_pass_;
};

}  // namespace
}  // namespace program

Kernel program_kernel(const Task& task) { return program::ProgramKernel(task, false); }
Kernel small_map_kernel(const Task& task) { return program::ProgramKernel(task, true); }

}  // namespace singa::cuda
