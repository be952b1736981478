#include "aten/expression.h"

#include <ATen/Context.h>

#include "graph/runtime/buffer.h"
#include "graph/runtime/recycling.h"

namespace singa::aten {
namespace {

using Kind = Instruction::Kind;

// Enough for most ops, so that the program and the inputs are each allocated once.
constexpr size_t kUsualInstructions = 8;
constexpr size_t kUsualInputs = 2;

// Records a copy of the input's distinct elements, and points the input at that. Returns the copy's storage.
c10::Storage take_snapshot(const char* name, Operand& input) {
  TORCH_INTERNAL_ASSERT(!input.view.indirect, name);
  View distinct = input.view;
  for (size_t d = 0; d < distinct.rank(); ++d) {
    if (distinct.strides[d] == 0) distinct.sizes[d] = 1;
  }
  const Tensor bytes = empty({distinct.distinct_bytes()}, at::kByte);
  const Operand copy{write_operand(bytes).block, dense_view(distinct.dtype, distinct.sizes, innermost_first(distinct))};
  Node node = blank_node(name);
  node.operation = copy_operation(distinct.dtype);
  node.inputs.push_back({input.block, distinct});
  node.outputs.push_back(copy);
  buffer::record(std::move(node));
  input.block = copy.block;
  input.view.offset = 0;
  for (size_t d = 0; d < distinct.rank(); ++d)
    input.view.strides[d] = distinct.sizes[d] == 1 ? 0 : copy.view.strides[d];
  return bytes.storage();
}

}  // namespace

Expression::Expression(const char* name, IntArrayRef sizes, ScalarType dtype, Tensors tensors)
    : sizes_(sizes.begin(), sizes.end()),
      compute_type_(compute_type(*dtype_of(dtype))),
      empty_(product(sizes_) == 0),
      borrows_(tensors == Tensors::Borrowed),
      node_(blank_node(name)) {
  node_.operation.program.reserve(kUsualInstructions);
  node_.inputs.reserve(kUsualInputs);
}

Term Expression::push(Instruction instruction) {
  node_.operation.program.push_back(instruction);
  return {this, static_cast<int16_t>(node_.operation.program.size() - 1)};
}

int32_t Expression::add_operand(const Tensor& tensor, std::vector<Operand>& operands, Accesses& accesses) const {
  View& view = operands.emplace_back().view;
  const IntArrayRef sizes = tensor.sizes();
  const IntArrayRef strides = tensor.strides();
  view.dtype = *dtype_of(tensor.scalar_type());
  view.sizes.append(sizes.begin(), sizes.end());
  view.strides.append(strides.begin(), strides.end());
  view.offset = tensor.storage_offset();
  Access& access = accesses.emplace_back();
  if (borrows_) {
    access.borrowed = &tensor.storage();
  } else {
    access.kept = tensor.storage();
  }
  return static_cast<int32_t>(accesses.size() - 1);
}

Term Expression::load_unconverted(const Tensor& tensor) {
  const int32_t index = add_operand(tensor, node_.inputs, inputs_);
  return push({Kind::Load, node_.inputs.back().view.dtype, 0, 0, index});
}

Term Expression::gather(const Lookup& lookup) {
  const Term offsets = load_unconverted(lookup.offsets);
  const int32_t index = add_operand(lookup.table, node_.inputs, inputs_);
  inputs_.back().indirect_dim = lookup.dim;
  return convert(push({Kind::Gather, *dtype_of(lookup.table.scalar_type()), 0, 1, index, {offsets.position}}),
                 compute_type_);
}

Term Expression::constant_in(const c10::Scalar& value, DType computed) {
  node_.scalars.push_back(computed == DType::I64 ? Scalar{.integer = value.toLong()}
                                                 : Scalar{.real = value.toDouble()});
  return push({Kind::Scalar, computed, 0, 0, static_cast<int32_t>(node_.scalars.size() - 1)});
}

Term Expression::convert(Term term, DType to) {
  const DType from = dtype(term);
  const bool exact = from == to || compute_type(from) == to || (from == DType::Bool && compute_type(to) == DType::F32);
  return exact ? term : push({Kind::Cast, to, 0, 1, 0, {term.position}});
}

Term Expression::apply(Formula formula, c10::ArrayRef<Factor> arguments) {
  const DType computed =
      compute_type(dtype(*std::ranges::find_if(arguments, [](const Factor& f) { return f.term.has_value(); })->term));
  Instruction instruction{Kind::Apply, computed, static_cast<uint8_t>(formula), static_cast<uint8_t>(arguments.size())};
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Factor& factor = arguments[i];
    instruction.arguments[i] =
        (factor.term ? convert(*factor.term, computed) : constant_in(factor.number, computed)).position;
  }
  return push(instruction);
}

void Expression::add_output(const Tensor& out, ReduceOp reduce_op, Term term) {
  if (!out.defined()) return;
  const DType to = *dtype_of(out.scalar_type());
  const bool widens = (reduce_op == ReduceOp::Sum || reduce_op == ReduceOp::Squares) &&
                      node_.operation.op == Op::Reduce && compute_type(dtype(term)) == DType::F32 && to == DType::F64;
  if (compute_type(dtype(term)) != compute_type(to) && !widens)
    term = convert(term, reduce_op == ReduceOp::None ? to : compute_type(to));
  push({Kind::Store,
        to,
        static_cast<uint8_t>(reduce_op),
        1,
        add_operand(out, node_.outputs, outputs_),
        {term.position}});
}

void Expression::store(const Tensor& out, Term term) { add_output(out, ReduceOp::None, term); }

void Expression::reduce(const Tensor& out, ReduceOp reduce_op, Term term) {
  // Recorders reduce an empty input only with a sum, which is zero.
  if (empty_ && out.defined() && out.numel() > 0) record_fill(node_.name, out, 0);
  node_.operation.op = Op::Reduce;
  add_output(out, reduce_op, term);
}

void Expression::scatter(const Lookup& lookup, ReduceOp reduce_op, Term term) {
  const Term offsets = load_unconverted(lookup.offsets);
  node_.operation.op = Op::Scatter;
  const int64_t bound = (lookup.table.size(lookup.dim) - 1) * lookup.table.stride(lookup.dim) + 1;
  node_.operation.attributes = ScatterOptions{bound, at::globalContext().deterministicAlgorithms()};
  add_output(lookup.table, reduce_op, term);
  outputs_.back().indirect_dim = lookup.dim;
  Instruction& store = node_.operation.program.back();
  store.arguments[store.arity++] = offsets.position;
}

// Finds the operand's block, and broadcasts its view.
void Expression::complete(Operand& operand, const Access& access, bool writing) const {
  operand.block = resolve(access.borrowed ? *access.borrowed : access.kept, operand.view, writing);
  View& view = operand.view;
  if (access.indirect_dim >= 0) {
    view.sizes = sizes_;
    view.strides[access.indirect_dim] = 0;
    view.indirect = true;
  }
  if (view.sizes == sizes_) return;
  TORCH_INTERNAL_ASSERT(view.rank() <= sizes_.size(), node_.name);
  Dims strides(sizes_.size());
  const size_t added = sizes_.size() - view.rank();
  for (size_t d = 0; d < view.rank(); ++d) {
    TORCH_INTERNAL_ASSERT(view.sizes[d] == 1 || view.sizes[d] == sizes_[added + d], node_.name);
    if (view.sizes[d] != 1) strides[added + d] = view.strides[d];
  }
  view.sizes = sizes_;
  view.strides = strides;
}

void Expression::record() {
  if (empty_ || outputs_.empty()) return;
  for (size_t i = 0; i < outputs_.size(); ++i) complete(node_.outputs[i], outputs_[i], true);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Operand& input = node_.inputs[i];
    complete(input, inputs_[i], false);
    // Tiles run in any order, so an input that an output may overwrite elsewhere is copied first.
    const auto clashes = [&](const Operand& output) {
      return output.block == input.block && !(output.view == input.view);
    };
    if (std::ranges::any_of(node_.outputs, clashes)) inputs_[i].kept = take_snapshot(node_.name, input);
  }
  buffer::record(std::move(node_));
}

Tensor evaluated(const char* name, IntArrayRef sizes, ScalarType dtype, c10::function_ref<Term(Expression&)> body) {
  Tensor result = empty(sizes, dtype);
  Expression e(name, sizes, dtype);
  e.store(result, body(e));
  e.record();
  return result;
}

Tensor filled(const char* name, IntArrayRef sizes, ScalarType dtype, const c10::Scalar& value) {
  Tensor result = empty(sizes, dtype);
  record_fill(name, result, value);
  return result;
}

void record_copy(const char* name, const Tensor& to, const Tensor& from) {
  Expression e(name, to.sizes(), from.scalar_type(), Expression::Tensors::Borrowed);
  e.store(to, e.load(from));
  e.record();
}

void record_fill(const char* name, const Tensor& to, const c10::Scalar& value) {
  Expression e(name, to.sizes(), to.scalar_type(), Expression::Tensors::Borrowed);
  e.store(to, e.constant(to.scalar_type() == at::kBool ? c10::Scalar(value.toBool()) : value));
  e.record();
}

Tensor converted(const char* name, const Tensor& tensor, ScalarType dtype) {
  if (!tensor.defined() || tensor.scalar_type() == dtype) return tensor;
  const Tensor copy = empty_like(tensor, dtype);
  record_copy(name, copy, tensor);
  return copy;
}

Tensor copied(const char* name, const Tensor& tensor, ScalarType dtype, at::MemoryFormat format) {
  Tensor copy = empty(tensor.sizes(), dtype, format);
  record_copy(name, copy, tensor);
  return copy;
}

Tensor contiguous(const char* name, const Tensor& tensor, ScalarType dtype) {
  if (!tensor.defined() || (tensor.scalar_type() == dtype && tensor.is_contiguous())) return tensor;
  return copied(name, tensor, dtype, at::MemoryFormat::Contiguous);
}

Tensor iota(const char* name, int64_t count) {
  const Tensor result = empty({count}, at::kLong);
  if (count > 0) record(name, {Op::Iota}, {}, {result});
  return result;
}

void record(const char* name, Operation operation, const TensorRefs& inputs, const TensorRefs& outputs,
            std::vector<Scalar> scalars) {
  Node node = blank_node(name);
  node.operation = std::move(operation);
  node.scalars = std::move(scalars);
  node.inputs.reserve(inputs.size());
  for (const Tensor& output : outputs) node.outputs.push_back(write_operand(output));
  for (const Tensor& input : inputs) {
    if (input.defined()) node.inputs.push_back(read_operand(input));
  }
  const DType dtype = (node.inputs.empty() ? node.outputs : node.inputs)[0].view.dtype;
  TORCH_CHECK_NOT_IMPLEMENTED(engine().supports(node.operation.op, dtype), name, ": this engine has no ",
                              info(node.operation.op).name, " kernel for ", dtype_name(dtype));
  buffer::record(std::move(node));
}

}  // namespace singa::aten
