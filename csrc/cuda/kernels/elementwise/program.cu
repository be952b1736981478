// The machine that runs any Map, Reduce or Scatter. A thread's coordinates, totals and values are 64-bit slots in
// shared memory, laid out [slot][thread]; the first are the coordinates. Every thread is at the same step, so nothing
// diverges. Only a team's totals pass between threads, in a fixed order, so reductions repeat bit for bit.
#include "cuda/kernels/device.h"
#include "cuda/kernels/elementwise/program.h"
#include "graph/math/rare_math.h"

namespace singa::cuda::program {

// Totals that one thread joins between two barriers. Two rounds then do for a whole block.
constexpr int kJoinedTogether = 16;

template <class T>
constexpr bool kAny = true;
template <class T>
constexpr bool kReal = std::is_floating_point_v<T>;
template <class T>
constexpr bool kInteger = std::is_integral_v<T>;

template <class Body>
SINGA_DEVICE void with_total(DType dtype, const Body& body) {
  compute_type(dtype) == DType::I64 ? body(int64_t{}) : body(double{});
}

template <class T>
SINGA_DEVICE T combine_by(ReduceOp reduce_op, T a, T b) {
  return reduce_op == ReduceOp::Max   ? combine<ReduceOp::Max>(a, b)
         : reduce_op == ReduceOp::Min ? combine<ReduceOp::Min>(a, b)
                                      : combine<ReduceOp::Sum>(a, b);
}

template <class T>
SINGA_DEVICE T evaluate(Formula function, T a, T b, T c, T d) {
  switch (function) {
#define SINGA_CASE(name, domain, formula)       \
  case Formula::name:                           \
    if constexpr (k##domain<T>) return formula; \
    break;
    SINGA_ALL_FORMULAS(SINGA_CASE)
#undef SINGA_CASE
  }
  return a;
}

SINGA_DEVICE const Layout& layout_of(const int64_t* entry) { return *reinterpret_cast<const Layout*>(entry); }

class Machine {
 public:
  SINGA_DEVICE explicit Machine(const int64_t* entry)
      : layout_(layout_of(entry)),
        code_(entry + kLayoutWords),
        slots_(shared_memory<uint64_t>() + thread_index()),
        threads_(thread_count()) {}

  SINGA_DEVICE void run(int64_t block) {
    if (layout_.guard.checks && (*layout_.guard.failed & layout_.guard.checks)) return;
    const int team = layout_.team;
    const int teams = threads_ / team;
    const int thread = thread_index();
    const int member = layout_.team_adjacent ? thread % team : thread / teams;
    const int own_team = layout_.team_adjacent ? thread / team : thread % teams;
    // Threads without a job go round too, for the barriers.
    for (int64_t first = block * teams; first < layout_.jobs; first += layout_.blocks * teams) {
      const bool has_job = first + own_team < layout_.jobs;
      clear_totals();
      if (has_job) run_job(first + own_team, member);
      if (team > 1) join_totals(member, layout_.team_adjacent ? 1 : teams);
      if (has_job && member == 0) store_totals();
    }
  }

 private:
  using Kind = Step::Kind;

  template <class T>
  SINGA_DEVICE T get(int slot, int threads_on = 0) const {
    const uint64_t word = slots_[slot * threads_ + threads_on];
    if constexpr (std::is_same_v<T, float>) {
      return math::from_bits(static_cast<uint32_t>(word));
    } else {
      return __builtin_bit_cast(T, word);
    }
  }

  template <class T>
  SINGA_DEVICE void set(int slot, T value) {
    if constexpr (std::is_same_v<T, float>) {
      slots_[slot * threads_] = math::bits(value);
    } else {
      slots_[slot * threads_] = __builtin_bit_cast(uint64_t, value);
    }
  }

  SINGA_DEVICE Step step_at(int at) const {
    const int64_t word = code_[at];
    return __builtin_bit_cast(Step, word);
  }

  SINGA_DEVICE int access_words() const { return 1 + layout_.rank; }

  // The first element of the batch, for the address and strides at this place in the code.
  template <class T>
  SINGA_DEVICE T* address(int at) const {
    int64_t offset = 0;
    SINGA_NO_UNROLL
    for (int axis = 0; axis < layout_.rank; ++axis) offset += get<int64_t>(axis) * code_[at + 1 + axis];
    return reinterpret_cast<T*>(code_[at]) + offset;
  }

  SINGA_DEVICE int64_t batch_stride(int at) const { return code_[at + 1 + layout_.batch_axis] * layout_.batch_gap; }

  SINGA_DEVICE void locate(int64_t index, int first_axis, int end_axis) {
    SINGA_NO_UNROLL
    for (int axis = first_axis; axis + 1 < end_axis; ++axis) set(axis, take_digit(index, code_[axis]));
    if (first_axis < end_axis) set(end_axis - 1, index);
  }

  SINGA_DEVICE void run_job(int64_t job, int member) {
    locate(job, layout_.reduced_rank, layout_.rank);
    const int64_t split = layout_.splits > 1 ? get<int64_t>(layout_.rank - 1) : 0;
    for (int64_t turn = split * layout_.team + member; turn < layout_.turns; turn += layout_.splits * layout_.team) {
      locate(turn, 0, layout_.reduced_rank);
      const int64_t room = layout_.batch_size - get<int64_t>(static_cast<int>(layout_.batch_axis));
      count_ = 1;
      SINGA_UNROLL
      for (int i = 1; i < kMaxBatch; ++i) count_ += i * layout_.batch_gap < room;
      for (int at = layout_.rank; at < layout_.body_end;) at += 1 + run_step(step_at(at), at + 1);
    }
  }

  // Returns how many words belong to the step, from `at` on.
  SINGA_DEVICE int run_step(Step step, int at) {
    switch (step.kind) {
      case Kind::Load:
      case Kind::Gather:
        elements::with_element(step.dtype, [&]<class E>(E) { load<E>(step, at); });
        return access_words();
      case Kind::Scalar:
        for_batch([&](int i) { set(step.result + i, code_[at]); });
        return 1;
      case Kind::Cast:
        with_compute_type(DType{step.function}, [&]<class T>(T) {
          elements::with_element(step.dtype, [&]<class E>(E) {
            for_batch([&](int i) { set(step.result + i, E::widen(E::narrow(get<T>(step.arguments[0] + i)))); });
          });
        });
        return 0;
      case Kind::Apply:
        with_compute_type(step.dtype, [&]<class T>(T) { apply<T>(step); });
        return 0;
      case Kind::Store:
        elements::with_element(step.dtype, [&]<class E>(E) { store<E>(step, at); });
        return access_words();
      case Kind::Scatter:
        with_compute_type(step.dtype, [&]<class T>(T) { scatter<T>(step, at); });
        return access_words();
      default:
        with_compute_type(step.dtype, [&]<class T>(T) { reduce_op<T>(step); });
        return 0;
    }
  }

  // Rolled, to keep the machine within the instruction cache.
  template <class Body>
  SINGA_DEVICE void for_batch(const Body& body) const {
    SINGA_NO_UNROLL
    for (int i = 0; i < count_; ++i) body(i);
  }

  template <class E>
  SINGA_DEVICE void load(Step step, int at) {
    using Stored = typename E::Stored;
    const Stored* const from = address<const Stored>(at);
    const int64_t stride = batch_stride(at);
    // All loads are under way before the first is waited for.
    const auto loaded = Pack<Stored, kMaxBatch>::of([&](int i) {
      const int64_t offset = i >= count_ ? -1 : step.kind == Kind::Gather ? get<int64_t>(step.arguments[0] + i) : 0;
      return offset < 0 ? Stored{} : from[i * stride + offset];
    });
    SINGA_UNROLL
    for (int i = 0; i < kMaxBatch; ++i) {
      if (i < count_) set(step.result + i, E::widen(loaded[i]));
    }
  }

  template <class T>
  SINGA_DEVICE void apply(Step step) {
    for_batch([&](int i) {
      set(step.result + i,
          evaluate(Formula{step.function}, get<T>(step.arguments[0] + i), get<T>(step.arguments[1] + i),
                   get<T>(step.arguments[2] + i), get<T>(step.arguments[3] + i)));
    });
  }

  template <class E>
  SINGA_DEVICE void store(Step step, int at) const {
    auto* const to = address<typename E::Stored>(at);
    const int64_t stride = batch_stride(at);
    for_batch([&](int i) { to[i * stride] = E::narrow(get<typename E::Computed>(step.arguments[0] + i)); });
  }

  template <class T>
  SINGA_DEVICE void scatter(Step step, int at) const {
    T* const table = address<T>(at);
    const int64_t stride = batch_stride(at);
    for_batch([&](int i) {
      const int64_t offset = get<int64_t>(step.arguments[1] + i);
      if (offset < 0) return;
      T* const to = table + i * stride + offset;
      const T value = get<T>(step.arguments[0] + i);
      switch (ReduceOp{step.function}) {
        case ReduceOp::Sum:
          return reduce_atomically<ReduceOp::Sum>(to, value);
        case ReduceOp::Max:
          return reduce_atomically<ReduceOp::Max>(to, value);
        case ReduceOp::Min:
          return reduce_atomically<ReduceOp::Min>(to, value);
        default:
          *to = value;
      }
    });
  }

  template <class T>
  SINGA_DEVICE void reduce_op(Step step) {
    const ReduceOp reduce_op{step.function};
    Total<T> total = get<Total<T>>(step.result);
    for_batch([&](int i) {
      const Total<T> value = get<T>(step.arguments[0] + i);
      total = combine_by(reduce_op, total, reduce_op == ReduceOp::Squares ? value * value : value);
    });
    set(step.result, total);
  }

  template <class Body>
  SINGA_DEVICE void for_totals(const Body& body) const {
    SINGA_NO_UNROLL
    for (int at = layout_.body_end; at < layout_.end; at += 1 + access_words()) body(step_at(at), at + 1);
  }

  SINGA_DEVICE void clear_totals() {
    for_totals([&](Step step, int) {
      const ReduceOp reduce_op{step.function};
      with_total(step.dtype, [&]<class T>(T) {
        set(step.result, reduce_op == ReduceOp::Max   ? identity<ReduceOp::Max, T>()
                         : reduce_op == ReduceOp::Min ? identity<ReduceOp::Min, T>()
                                                      : identity<ReduceOp::Sum, T>());
      });
    });
  }

  // Into the first member's. Members are `spacing` threads apart. In a round, those that write are not read.
  SINGA_DEVICE void join_totals(int member, int spacing) {
    for (int holders = layout_.team; holders > 1;) {
      const int joiners = math::max(holders / kJoinedTogether, 1);
      barrier();
      if (member < joiners) {
        for_totals([&](Step step, int) {
          with_total(step.dtype, [&]<class T>(T) {
            T total = get<T>(step.result);
            for (int other = joiners; other < holders; other += joiners)
              total = combine_by(ReduceOp{step.function}, total, get<T>(step.result, other * spacing));
            set(step.result, total);
          });
        });
      }
      holders = joiners;
    }
    barrier();  // before the next job clears what is being read
  }

  SINGA_DEVICE void store_totals() const {
    for_totals([&](Step step, int at) {
      elements::with_element(step.dtype, [&]<class E>(E) {
        *address<typename E::Stored>(at) = E::narrow(get<Total<typename E::Computed>>(step.result));
      });
    });
  }

  const Layout& layout_;
  const int64_t* const code_;
  uint64_t* const slots_;
  const int threads_;
  int count_ = 0;  // of the elements in this batch
};

SINGA_KERNEL(run_inline_programs, InlinePrograms) {
  int at = 0;
  int64_t block = block_index();
  for (; block >= layout_of(p.words + at).blocks; at += kLayoutWords + layout_of(p.words + at).end)
    block -= layout_of(p.words + at).blocks;
  Machine(p.words + at).run(block);
}

SINGA_KERNEL(run_uploaded_program, UploadedProgram) { Machine(p.entry).run(block_index()); }

}  // namespace singa::cuda::program
