// A product whose weight is `(codes.to(dtype) - zeros) * scales`, with a scale and a zero for each group of codes in a
// row, becomes a QuantizedMatMul. That reads the bytes, and rounds each weight as the program would have.
//
// It is legal when nothing overwrites those three before the product.
#include "graph/ir/usage.h"
#include "graph/passes/passes.h"
#include "graph/passes/splice.h"

namespace singa::passes {
namespace {

class QuantizedWeight {
 public:
  QuantizedWeight(const Graph& graph, const Usage& usage) : graph_(graph), usage_(usage) {}

  std::optional<Task> product_of(int t) const {
    const Task& product = graph_.tasks[t];
    const Use& weight = product.inputs[1];
    const Task* const scaling = weight.view.rank() == 2 ? producer(weight, Formula::Mul) : nullptr;
    if (!scaling) return {};
    const View& all = scaling->outputs[0].view;
    const Size depth = weight.view.sizes[0], columns = weight.view.sizes[1];
    if ((all.dtype != DType::F32 && all.dtype != DType::BF16) || all.rank() < 2 || all.rank() > 3 ||
        !all.is_contiguous() || all.sizes[0] != columns || all.numel() != depth * columns ||
        !(weight.view == dense_view<Size>(all.dtype, weight.view.sizes, {0, 1})))
      return {};

    const Task* const centring = scaling->inputs[0].view == all ? producer(scaling->inputs[0], Formula::Sub) : nullptr;
    if (centring && !(centring->outputs[0].view == all)) return {};
    Use codes = narrow_source((centring ? centring : scaling)->inputs[0]);
    const std::optional<Use> scales = per_group(scaling->inputs[1]);
    const std::optional<Use> zeros = centring ? per_group(narrow_source(centring->inputs[1])) : scales;
    if (!is_byte(codes.view.dtype) || !codes.view.is_contiguous() || !scales || !zeros) return {};
    // A difference of two bytes of one type is exact in bfloat16, and others may not be.
    if (centring && all.dtype != DType::F32 && zeros->view.dtype != codes.view.dtype) return {};
    codes.view.sizes = {columns, depth};
    codes.view.strides = {depth, 1};

    Task task = product;
    task.operation.op = Op::QuantizedMatMul;
    task.operation.attributes =
        Quantization{.zeros = centring ? Quantization::Zeros::Before : Quantization::Zeros::None,
                     .rounds = all.dtype == DType::BF16};
    task.inputs[1] = codes;
    task.inputs.insert(task.inputs.begin() + 2, {*scales, *zeros});
    const auto is_overwritten = [&](const Use& input) { return usage_[input.value].overwritten <= t; };
    return std::ranges::any_of(task.inputs, is_overwritten) ? std::nullopt : std::optional(task);
  }

 private:
  static bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

  // The Map that made the value as the formula of its two inputs, which have its dtype.
  const Task* producer(const Use& use, Formula formula) const {
    if (!usage_[use.value].written_once) return nullptr;
    const Task& task = graph_.tasks[usage_[use.value].producer];
    return task.op() == Op::Map && task.operation.program == binary_program(formula, use.view.dtype) ? &task : nullptr;
  }

  Use narrow_source(const Use& use) const {
    if (!usage_[use.value].written_once) return use;
    const Task& cast = graph_.tasks[usage_[use.value].producer];
    return is_exact_widening(cast) ? through_copy(cast.inputs[0], cast.outputs[0].view, use.view).value_or(use) : use;
  }

  // As [rows, groups], if it is the same throughout each group.
  static std::optional<Use> per_group(Use use) {
    View& view = use.view;
    if (view.strides.back() != 0) return {};
    view.sizes = {view.sizes[0], view.rank() == 3 ? view.sizes[1] : 1};
    view.strides = {view.strides[0], view.strides[1]};
    return use;
  }

  const Graph& graph_;
  const Usage& usage_;
};

}  // namespace

void read_quantized_weights(Graph& graph, const Engine& engine) {
  if (!engine.supports(Op::QuantizedMatMul, DType::F32)) return;
  const Usage usage(graph);
  for (int t = 0; t < std::ssize(graph.tasks); ++t) {
    if (graph.tasks[t].op() != Op::MatMul) continue;
    if (std::optional<Task> task = QuantizedWeight(graph, usage).product_of(t)) graph.tasks[t] = std::move(*task);
  }
}

}  // namespace singa::passes
