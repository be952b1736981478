#include "recorder.h"

#include "graph/ir/printer.h"
#include "graph/plan/sized_plan.h"

namespace singa::testing {
namespace {

using Kind = Instruction::Kind;

Operand broadcast(Operand tensor, const Dims& sizes) {
  View& view = tensor.view;
  Dims strides(sizes.size());
  const size_t added = sizes.size() - view.rank();
  for (size_t d = 0; d < view.rank(); ++d) strides[added + d] = view.sizes[d] == 1 ? 0 : view.strides[d];
  view.sizes = sizes;
  view.strides = strides;
  return tensor;
}

}  // namespace

Operand temporary(const Dims& sizes, DType dtype) {
  Dims innermost_first;
  for (size_t d = sizes.size(); d-- > 0;) innermost_first.push_back(d);
  const Operand tensor{std::make_shared<Block>(product(sizes) * item_size(dtype)),
                       dense_view(dtype, sizes, innermost_first)};
  tensor.block->live = false;
  return tensor;
}

Operand input(const Dims& sizes, DType dtype) {
  const Operand tensor = keep(temporary(sizes, dtype));
  std::fill_n(buffer::claim_unused(*tensor.block), tensor.block->bytes, 0);
  return tensor;
}

Operand keep(Operand tensor) {
  tensor.block->live = true;
  return tensor;
}

Operand transposed(Operand matrix) {
  std::swap(matrix.view.sizes[0], matrix.view.sizes[1]);
  std::swap(matrix.view.strides[0], matrix.view.strides[1]);
  return matrix;
}

Node map_node(Formula formula, std::vector<Operand> inputs, const Operand& out, std::optional<double> scalar) {
  Node node{"map", {}, {}, {out}, {}, {}};
  Program& program = node.operation.program;
  for (const Operand& each : inputs) {
    program.push_back({Kind::Load, DType::F32, 0, 0, static_cast<int32_t>(node.inputs.size())});
    node.inputs.push_back(broadcast(each, out.view.sizes));
  }
  if (scalar) {
    program.push_back({Kind::Scalar, DType::F32});
    node.scalars.push_back({.real = *scalar});
  }
  const auto arity = static_cast<uint8_t>(program.size());
  Instruction apply{Kind::Apply, DType::F32, static_cast<uint8_t>(formula), arity};
  for (int16_t a = 0; a < arity; ++a) apply.arguments[a] = a;
  program.push_back(apply);
  program.push_back({Kind::Store, DType::F32, 0, 1, 0, {arity}});
  return node;
}

Operand Recorder::map(Formula formula, std::vector<Operand> inputs, std::optional<double> scalar) {
  const Operand out = temporary(inputs[0].view.sizes);
  nodes.push_back(map_node(formula, std::move(inputs), out, scalar));
  return out;
}

void Recorder::map_into(const Operand& out, Formula formula, std::vector<Operand> inputs) {
  nodes.push_back(map_node(formula, std::move(inputs), out));
}

Operand Recorder::copy(const Operand& from) {
  return add(copy_operation(DType::F32), {from}, temporary(from.view.sizes));
}

Operand Recorder::sum(const Operand& terms) {
  Operation operation = copy_operation(DType::F32);
  operation.op = Op::Reduce;
  operation.program.back().function = static_cast<uint8_t>(ReduceOp::Sum);
  const Operand total = temporary({1});
  add(operation, {terms}, broadcast(total, terms.view.sizes));
  return total;
}

Operand Recorder::matmul(const Operand& a, const Operand& b) {
  return add({Op::MatMul, MatMulOptions{}}, {a, b}, temporary({a.view.sizes[0], b.view.sizes[1]}));
}

Operand Recorder::conv(const Operand& image, const Operand& weight) {
  Dims sizes = image.view.sizes;
  sizes[1] = weight.view.sizes[0];
  return add({Op::Conv, Window{}}, {image, weight}, temporary(sizes));
}

Operand Recorder::gather_rows(const Operand& table, const Operand& indices) {
  const int64_t count = indices.view.sizes[0], width = table.view.sizes[1];
  const Indexing rule{.extent = table.view.sizes[0], .stride = width};
  Operand offsets = add({Op::Offsets, rule}, {indices}, temporary({count}, DType::I64));
  offsets.view = {DType::I64, {count, width}, {1, 0}};
  const Operand rows{table.block, {DType::F32, {count, width}, {0, 1}, 0, true}};
  const Program program{
      {Kind::Load, DType::I64}, {Kind::Gather, DType::F32, 0, 1, 1, {0}}, {Kind::Store, DType::F32, 0, 1, 0, {1}}};
  return add({Op::Map, {}, program}, {offsets, rows}, temporary({count, width}));
}

void Recorder::collective(const Operand& tensor) { add({Op::Collective}, {tensor}, tensor); }

Operand Recorder::add(Operation operation, std::vector<Operand> inputs, const Operand& out) {
  nodes.push_back({info(operation.op).name, std::move(operation), std::move(inputs), {out}, {}, {}});
  return out;
}

Batch Recorder::batch(Batch::Deferral deferral, const Block* wanted) {
  std::vector<Node> carried;
  Batch batch;
  batch.take(carried, nodes, 1, deferral, wanted);
  batch.start({});
  return batch;
}

Settings only(std::initializer_list<Pass> passes, Schedule schedule) {
  Settings settings{.schedule = schedule, .disabled = kAllPasses, .any_size = true, .verify = true};
  settings.disabled &= ~(1 << static_cast<int>(Pass::Winograd));  // leaving that one out is what changes a graph
  for (Pass pass : passes) settings.disabled &= ~(1 << static_cast<int>(pass));
  return settings;
}

Plan plan_of(const Batch& batch, const Settings& settings) { return SizedPlan(batch, {}, settings, engine()).plan; }

std::string optimized(const Batch& batch, const Settings& settings) {
  return "\n" + to_text(plan_of(batch, settings).graph);
}

}  // namespace singa::testing
