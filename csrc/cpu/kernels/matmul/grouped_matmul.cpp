// One product for each group of rows, or of the depth, whose ends are known only when it runs.
#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {

Kernel grouped_matmul_kernel(const Task& task, const InputAliases&) {
  const View &a = task.inputs[0].view, &b = task.inputs[1].view;
  const bool cuts_rows = b.rank() == 3;
  const int64_t groups = task.inputs[2].view.numel();
  MatrixProduct whole;
  whole.rows = a.sizes[0];
  whole.depth = a.sizes[1];
  whole.columns = whole.c_row_stride = b.sizes.back();
  whole.a = {nullptr, 0, a.strides[0], a.strides[1]};
  whole.b = {nullptr, cuts_rows ? b.strides[0] : 0, b.strides[b.rank() - 2], b.strides.back()};
  return [=](const Arguments& arguments) {
    const auto* const ends = reinterpret_cast<const int64_t*>(arguments.inputs[2]);
    if (ends[0] < 0 || !std::is_sorted(ends, ends + groups))
      throw Error(Error::Kind::Runtime, "the groups' offsets must not be negative, and must not decrease");
    float* const c = floats(arguments.outputs[0]);
    int64_t begin = 0;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t end = std::min(ends[group], cuts_rows ? whole.rows : whole.depth);
      MatrixProduct p = whole;
      (cuts_rows ? p.rows : p.depth) = end - begin;
      p.a.data = floats(arguments.inputs[0]) + begin * (cuts_rows ? p.a.row_stride : p.a.column_stride);
      p.b.data = floats(arguments.inputs[1]) + (cuts_rows ? group * p.b.batch_stride : begin * p.b.row_stride);
      p.c = c + (cuts_rows ? begin : group * p.rows) * p.columns;
      if (std::exchange(begin, end) == end) {
        std::fill_n(p.c, p.rows * p.columns, 0.f);
      } else if (has_few_rows(p)) {
        multiply_few_rows(p, p.b.data, DType::F32, arguments.threads);
      } else {
        multiply(p, arguments.threads);
      }
    }
    if (cuts_rows) std::fill(c + begin * whole.columns, c + whole.rows * whole.columns, 0.f);
  };
}

}  // namespace singa::cpu::SINGA_ISA
