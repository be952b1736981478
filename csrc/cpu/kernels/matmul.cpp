// Products of strided matrices.
#include "cpu/kernels/fold.h"
#include "cpu/kernels/gemm.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// With no more rows than this, packing B would cost more than the arithmetic.
constexpr int64_t kFewRows = 4;
// Adding up rows keeps one running fp32 sum over the whole depth.
constexpr int64_t kMostDepthByRows = 16384;

// Each element of C as a dot product, for operands that are both contiguous along the depth.
void multiply_by_dots(const MatrixProduct& p, int threads) {
  constexpr int kTogether = 4;  // columns that share each load of A, and hide the latency
  const int64_t groups = ceil_div(p.columns, kTogether);
  parallel(p.batch * groups, threads_for(p.batch * p.columns * p.depth, threads), [&](int64_t begin, int64_t end, int) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t item = job / groups, first = job % groups * kTogether;
      const float* b[kTogether];
      for (int j = 0; j < kTogether; ++j)
        b[j] = p.b.data + item * p.b.batch_stride + std::min(first + j, p.columns - 1) * p.b.column_stride;
      for (int64_t row = 0; row < p.rows; ++row) {
        const float* a = p.a.data + item * p.a.batch_stride + row * p.a.row_stride;
        double totals[kTogether] = {};
        constexpr int64_t kPiece = 4096;  // summed in float
        for (int64_t start = 0; start < p.depth; start += kPiece) {
          Vec sums[kTogether] = {};
          for (int64_t k = start; k < std::min(p.depth, start + kPiece); k += kWidth) {
            const Lanes lanes(p.depth - k);
            const Vec across = lanes.load(a + k);
            for (int j = 0; j < kTogether; ++j) sums[j] = madd(across, lanes.load(b[j] + k), sums[j]);
          }
          for (int j = 0; j < kTogether; ++j) {
            float lanes[kWidth];
            store(lanes, sums[j]);
            totals[j] += fold_run<Fold::Sum>(lanes, kWidth);
          }
        }
        float* c = p.c + item * p.c_batch_stride + row * p.c_row_stride;
        for (int64_t n = first; n < std::min(p.columns, first + kTogether); ++n) {
          c[n] = static_cast<float>(totals[n - first]) + (p.shared_bias ? p.shared_bias[n] : 0);
        }
      }
    }
  });
}

// C as sums of the rows of B, for a B that is contiguous along them. It streams through once, unpacked.
void multiply_by_rows(const MatrixProduct& p, int threads) {
  constexpr int kTogether = 8;            // rows of B for each pass over C
  constexpr int64_t kMostColumns = 2048;  // C stays in the first-level cache
  threads = threads_for(p.batch * p.columns * p.depth, threads);
  const int64_t width = std::min(kMostColumns, round_up(ceil_div(p.columns, ceil_div(threads, p.batch)), kPanel));
  const int64_t pieces = ceil_div(p.columns, width);
  parallel(p.batch * pieces, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t item = job / pieces, first = job % pieces * width, count = std::min(width, p.columns - first);
      const auto add = [&]<int N>(int64_t k) {
        const int64_t stride = p.b.row_stride;
        const float* b = p.b.data + item * p.b.batch_stride + k * stride + first;
        for (int64_t row = 0; row < p.rows; ++row) {
          float* c = p.c + item * p.c_batch_stride + row * p.c_row_stride + first;
          const float* start = k > 0 ? c : p.shared_bias ? p.shared_bias + first : nullptr;
          Vec a[N];
          for (int i = 0; i < N; ++i)
            a[i] = broadcast(p.a.data[item * p.a.batch_stride + row * p.a.row_stride + (k + i) * p.a.column_stride]);
          for (int64_t n = 0; n < count; n += kWidth) {
            const Lanes lanes(count - n);
            Vec sum{};
#pragma GCC unroll 8
            for (int i = 0; i < N; ++i) sum = madd(a[i], lanes.load(b + i * stride + n), sum);
            lanes.store(c + n, start ? sum + lanes.load(start + n) : sum);
          }
        }
      };
      int64_t k = 0;
      for (; k + kTogether <= p.depth; k += kTogether) add.template operator()<kTogether>(k);
      for (; k < p.depth; ++k) add.template operator()<1>(k);
    }
  });
}

}  // namespace

void Panels::fill(const Matrix& b, int64_t columns) const {
  if (b.column_stride == 1) {
    // A few rows at a time, so that reads follow rows and writes follow panels.
    constexpr int64_t kTogether = 8;
    const int64_t whole = columns / kPanel * kPanel, rows = depth, stride = b.row_stride;
    for (int64_t first = 0; first < rows; first += kTogether) {
      const int64_t count = std::min(kTogether, rows - first);
      for (int64_t n = 0; n < whole; n += kPanel) {
        const float* from = b.data + first * stride + n;
        float* to = at(first, n);
        for (int64_t k = 0; k < count; ++k) {
#pragma GCC unroll 4
          for (int i = 0; i < kPanel; i += kWidth) store(to + k * kPanel + i, load(from + k * stride + i));
        }
      }
      for (int64_t k = first; whole < columns && k < first + count; ++k)
        put(k, whole, b.data + k * stride + whole, columns - whole);
    }
    return;
  }
  for (int64_t n = 0; n < columns; n += kPanel) {
    const int64_t width = std::min(kPanel, columns - n);
    const float* from = b.data + n * b.column_stride;
    float* to = at(0, n);
    if (b.row_stride == 1) {
      transpose(to, kPanel, from, b.column_stride, depth, width);
      continue;
    }
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < width; ++j) to[k * kPanel + j] = from[k * b.row_stride + j * b.column_stride];
    }
  }
}

void MatrixProduct::pack(int64_t item, Range depths, Range columns, Panels panels) const {
  const float* block = b.data + item * b.batch_stride + depths.begin * b.row_stride + columns.begin * b.column_stride;
  panels.fill({block, 0, b.row_stride, b.column_stride}, columns.size());
}

void MatrixProduct::describe(int64_t item, Range group, int index, Range depths, float* scratch, Strip& strip) const {
  constexpr int64_t kPadded = 8;  // a strip's rows in the packed form, which one 32-byte move fills
  const float* block = a.data + item * a.batch_stride + group.begin * a.row_stride + depths.begin * a.column_stride;
  Run& run = strip.runs[0];
  run.first = 0;
  run.length = depths.size();
  strip.run_count = 1;
  if (a.row_stride != 1 || a.column_stride <= kStrip * kStripGroup) {
    for (int r = 0; r < kStrip; ++r) run.rows[r] = block + (index * kStrip + r) * a.row_stride;
    strip.step = a.column_stride;
    if (a.column_stride == 1 && a.row_stride > depths.size()) {
      strip.ahead = run.rows[0] + kStrip * a.row_stride;
      strip.ahead_stride = a.row_stride;
    }
    return;
  }
  // A transposed A would touch a new cache line at each step, so the group's strips are packed.
  for (int64_t k = 0; index == 0 && k < depths.size(); ++k) {
    const float* from = block + k * a.column_stride;
    for (int64_t i = 0; i < kStrip * kStripGroup; i += 16) __builtin_prefetch(from + kStrip * kStripGroup + i, 0, 2);
    float* to = scratch + k * kPadded;
    int64_t row = 0;
    for (; row < group.size() && group.begin + row + kPadded <= rows; row += kStrip, to += depths.size() * kPadded) {
      std::memcpy(to, from + row, kPadded * sizeof(float));
    }
    for (; row < group.size(); row += kStrip, to += depths.size() * kPadded) {
      for (int64_t r = 0; r < kStrip; ++r) to[r] = row + r < group.size() ? from[row + r] : 0;
    }
  }
  for (int r = 0; r < kStrip; ++r) run.rows[r] = scratch + index * depths.size() * kPadded + r;
  strip.step = kPadded;
}

void MatrixProduct::locate_output(int64_t item, int64_t row, int count, float** pointers) const {
  for (int r = 0; r < count; ++r) pointers[r] = c + item * c_batch_stride + (row + r) * c_row_stride;
}

Kernel matmul_kernel(const Task& task, const Overwriters& overwriters) {
  const auto batched = [](const View& view) {
    return view.rank() == 3
               ? view
               : View{view.dtype, {1, view.sizes[0], view.sizes[1]}, {0, view.strides[0], view.strides[1]}};
  };
  const View a = batched(task.inputs[0].view), b = batched(task.inputs[1].view);
  MatrixProduct shape;
  shape.batch = a.sizes[0], shape.rows = a.sizes[1], shape.depth = a.sizes[2], shape.columns = b.sizes[2];
  shape.a = {nullptr, a.strides[0], a.strides[1], a.strides[2]};
  shape.b = {nullptr, b.strides[0], b.strides[1], b.strides[2]};
  shape.c_batch_stride = shape.rows * shape.columns, shape.c_row_stride = shape.columns;
  shape.item_rows = shape.rows;
  const Range all_rows{0, shape.batch * shape.rows}, all_columns{0, shape.columns};
  const bool has_bias = task.anchor_inputs() > 2;
  const bool dots = (shape.rows <= kFewRows || shape.columns == 1) && a.strides[2] == 1 && b.strides[1] == 1;
  // A matrix times a vector is the vector times its transpose, which threads can share.
  const int first = dots && shape.columns == 1 && !has_bias;
  if (first) {
    shape.a = {nullptr, b.strides[0], 0, 1};
    shape.b = {nullptr, a.strides[0], 1, a.strides[1]};
    std::swap(shape.rows, shape.columns);
  }
  return [=, compiled = EpilogueProgram::of(task, overwriters)](const Arguments& arguments) {
    Epilogue epilogue(compiled.get(), arguments);
    MatrixProduct product = shape;
    product.a.data = floats(arguments.inputs[first]);
    product.b.data = floats(arguments.inputs[1 - first]);
    product.c = floats(arguments.outputs[0]);
    if (has_bias) product.shared_bias = floats(arguments.inputs[2]);
    product.epilogue = &epilogue;
    const bool by_rows = product.b.column_stride == 1 && product.columns >= kPanel && product.depth <= kMostDepthByRows;
    if (product.rows > kFewRows || !(dots || by_rows)) return multiply(product, arguments.threads);
    (dots ? multiply_by_dots : multiply_by_rows)(product, arguments.threads);
    epilogue(0, all_rows, all_columns);
  };
}

}  // namespace singa::cpu::SINGA_ISA
