// Records nodes. Elementwise work and reductions are written as expressions over whole tensors:
//
//   Expression e("aten::example", x.sizes(), x.scalar_type());
//   e.store(out, (e.load(x) - e.load(mean)) * 2);
//   e.record();
#pragma once

#include "aten/tensors.h"

namespace singa::aten {

class Expression;

struct Term {
  Expression* expression;
  int16_t position;
};

// A term, or a number that takes the type of the terms beside it.
struct Factor {
  Factor(Term term) : term(term) {}
  Factor(double number) : number(number) {}

  std::optional<Term> term;
  double number = 0;
};

// Elements of a table, picked along one dimension by checked offsets. In the other dimensions the
// table has the expression's indices. The offsets are broadcast.
struct Lookup {
  Tensor table;
  int64_t dim;
  Tensor offsets;
};

class Expression {
 public:
  // Borrowing is quicker, and is for a caller whose tensors all outlive record().
  enum class Tensors { Kept, Borrowed };

  // Tensors are broadcast to `sizes`, and by default computed on as `dtype` is: halves as float.
  Expression(const char* name, IntArrayRef sizes, ScalarType dtype, Tensors tensors = Tensors::Kept);

  Term load(const Tensor& tensor) { return convert(load_unconverted(tensor), compute_type_); }
  // Rounded to the dtype first, as type promotion does.
  Term load(const Tensor& tensor, ScalarType dtype) { return cast(load_unconverted(tensor), dtype); }
  Term gather(const Lookup& lookup);
  // The number stands in for an undefined tensor.
  Term load_or(const Tensor& tensor, double fallback) { return tensor.defined() ? load(tensor) : constant(fallback); }
  Term constant(const c10::Scalar& value) { return constant_in(value, compute_type_); }
  Term constant(const c10::Scalar& value, ScalarType dtype) {
    return cast(constant_in(value, compute_type(*dtype_of(dtype))), dtype);
  }
  Term cast(Term term, ScalarType dtype) { return convert(term, *dtype_of(dtype)); }
  Term apply(Formula formula, c10::ArrayRef<Factor> arguments);

  // Does nothing if `out` is undefined.
  void store(const Tensor& out, Term term);
  // `out` has size one, or no dimension, where it is reduced. An expression's reduced outputs share one shape.
  void reduce(const Tensor& out, ReduceOp reduce_op, Term term);
  // The table must be the expression's only output, have a compute type, and share no memory with the inputs.
  void scatter(const Lookup& lookup, ReduceOp reduce_op, Term term);
  void record();

 private:
  Term push(Instruction instruction);
  Term load_unconverted(const Tensor& tensor);
  Term constant_in(const c10::Scalar& value, DType computed);
  Term convert(Term term, DType dtype);
  DType dtype(Term term) const { return node_.operation.program[term.position].dtype; }
  void add_output(const Tensor& out, ReduceOp reduce_op, Term term);

  // What the node's operand does not hold. Blocks are found only in record(), because writing to a copy-on-write
  // storage changes its block.
  struct Access {
    const c10::Storage* borrowed = nullptr;
    c10::Storage kept;  // keeps a temporary live until the node that uses it is in the buffer
    int64_t indirect_dim = -1;
  };
  using Accesses = c10::SmallVector<Access, 4>;

  // Returns the new operand's position.
  int32_t add_operand(const Tensor& tensor, std::vector<Operand>& operands, Accesses& accesses) const;
  void complete(Operand& operand, const Access& access, bool writing) const;

  Dims sizes_;
  DType compute_type_;
  bool empty_;
  bool borrows_;
  Node node_;
  Accesses inputs_, outputs_;
};

template <class... Rest>
Term apply(Formula formula, Term first, Rest... rest) {
  return first.expression->apply(formula, {Factor(first), Factor(rest)...});
}

inline Term operator+(Term a, Factor b) { return apply(Formula::Add, a, b); }
inline Term operator-(Term a, Factor b) { return apply(Formula::Sub, a, b); }
inline Term operator*(Term a, Factor b) { return apply(Formula::Mul, a, b); }
inline Term operator/(Term a, Factor b) { return apply(Formula::Div, a, b); }
inline Term operator-(double a, Term b) { return b.expression->apply(Formula::Sub, {a, b}); }

// A new contiguous tensor that holds body(expression). The expression computes on the tensor's dtype.
Tensor evaluated(const char* name, IntArrayRef sizes, ScalarType dtype, c10::function_ref<Term(Expression&)> body);
Tensor filled(const char* name, IntArrayRef sizes, ScalarType dtype, const c10::Scalar& value);
// `from` is broadcast and converted.
void record_copy(const char* name, const Tensor& to, const Tensor& from);
void record_fill(const char* name, const Tensor& to, const c10::Scalar& value);
// The tensor itself if it has the dtype, else a converted copy.
Tensor converted(const char* name, const Tensor& tensor, ScalarType dtype);
// A new tensor in that format, whatever the strides of the given one.
Tensor copied(const char* name, const Tensor& tensor, ScalarType dtype, at::MemoryFormat format);
Tensor contiguous(const char* name, const Tensor& tensor, ScalarType dtype);
// 0, 1, ..., count - 1 as int64.
Tensor iota(const char* name, int64_t count);

// Records a primitive that the engine supports. Undefined inputs are left out; every operand must have elements.
void record(const char* name, Operation operation, const TensorRefs& inputs, const TensorRefs& outputs,
            std::vector<Scalar> scalars = {});

}  // namespace singa::aten
