// Makes small batches by hand, as the recorders of csrc/aten/ would. All tensors are float32 unless they are indices.
#pragma once

#include <optional>
#include <string>

#include "graph/plan/plan.h"
#include "graph/runtime/buffer.h"

namespace singa::testing {

inline Phase current_phase = Phase::WithoutGrad;

// A contiguous tensor that no variable holds, and that has no value yet.
Operand temporary(const Dims& sizes, DType dtype = DType::F32);
// One that has a value and outlasts the batch.
Operand input(const Dims& sizes, DType dtype = DType::F32);
// Makes it outlast the batch.
Operand keep(Operand tensor);
Operand transposed(Operand matrix);

// The inputs are broadcast. A scalar is the formula's last argument.
Node map_node(Formula formula, std::vector<Operand> inputs, const Operand& out, std::optional<double> scalar = {});

class Recorder {
 public:
  Operand map(Formula formula, std::vector<Operand> inputs, std::optional<double> scalar = {});
  void map_into(const Operand& out, Formula formula, std::vector<Operand> inputs);
  Operand copy(const Operand& from);
  Operand sum(const Operand& terms);
  Operand matmul(const Operand& a, const Operand& b);
  // With a filter of one pixel.
  Operand conv(const Operand& image, const Operand& weight);
  Operand gather_rows(const Operand& table, const Operand& indices);
  void collective(const Operand& tensor);
  Operand add(Operation operation, std::vector<Operand> inputs, const Operand& out);

  // Takes the nodes.
  Batch batch(Batch::Deferral deferral = Batch::Deferral::None, const Block* wanted = nullptr);

  std::vector<Node> nodes;
};

// Settings under which only these passes run, with the verifier, on tensors of any size.
Settings only(std::initializer_list<Pass> passes, Schedule schedule = Schedule::Serial);

Plan plan_of(const Batch& batch, const Settings& settings);

// The graph's text after the passes. It starts with a newline, as a raw string literal does.
std::string optimized(const Batch& batch, const Settings& settings);

}  // namespace singa::testing
