// The MatMul primitive: which form of the product suits its shape and its dtype.
#include "cpu/kernels/matmul/gemm.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// B is of bytes or 16-bit floats, and A may be of those floats. They are widened a block at a time, on their way into
// the cache.
struct NarrowProduct final : MatrixProduct {
  static constexpr int64_t kItem = 2;  // of a narrow A

  NarrowProduct(const MatrixProduct& shape, DType left_dtype, const char* left, DType right_dtype, const char* right)
      : MatrixProduct(shape),
        widen_a(left_dtype == DType::F32 ? nullptr : widening_loop(left_dtype)),
        widen_b(widening_loop(right_dtype)),
        b_item(item_size(right_dtype)),
        left(left),
        right(right) {
    packing_cost *= 2;
  }

  void pack(int64_t item, Range depths, Range columns, float*, Panels panels) const override {
    constexpr int64_t kChunk = 4096 / kPanel;
    alignas(64) float wide[kChunk * kPanel];
    for (int64_t n = 0; n < columns.size(); n += kPanel) {
      for (int64_t k = 0; k < depths.size(); k += kChunk) {
        const int64_t height = std::min(kChunk, depths.size() - k);
        const int64_t width = std::min(kPanel, columns.size() - n);
        const char* from = right + b_item * (item * b.batch_stride + (depths.begin + k) * b.row_stride +
                                             (columns.begin + n) * b.column_stride);
        const Panels chunk{panels.at(k, n), height};
        if (b.row_stride == 1) {
          widen_b(wide, from, {b.column_stride, 1}, width, height);
          chunk.fill({wide, 0, 1, height}, width);
        } else {
          widen_b(width == kPanel ? chunk.data : wide, from, {b.row_stride, b.column_stride}, height, width);
          if (width < kPanel) chunk.fill({wide, 0, width, 1}, width);
        }
      }
    }
  }

  void describe(int64_t item, Range group, int index, Range depths, float* scratch, Strip& strip) const override {
    if (!widen_a) return MatrixProduct::describe(item, group, index, depths, scratch, strip);
    const char* from =
        left + kItem * (item * a.batch_stride + group.begin * a.row_stride + depths.begin * a.column_stride);
    Run& run = strip.runs[strip.run_count++] = {{}, 0, depths.size()};
    if (a.row_stride == 1) {
      if (index == 0) widen_a(scratch, from, {a.column_stride, 1}, depths.size(), group.size());
      for (int r = 0; r < kStrip; ++r) run.rows[r] = scratch + index * kStrip + r;
      strip.step = group.size();
      return;
    }
    widen_a(scratch, from + kItem * index * kStrip * a.row_stride, {a.row_stride, a.column_stride},
            std::min<int64_t>(kStrip, group.size() - index * kStrip), depths.size());
    for (int r = 0; r < kStrip; ++r) run.rows[r] = scratch + r * depths.size();
  }

  LoadLoop widen_a, widen_b;
  int64_t b_item;
  const char *left, *right;
};

// Many products of matrices whose rows fit a vector. Packing would take longer than the arithmetic.
constexpr int64_t kTinyDepth = 16;

template <class T>
bool are_tiny(const MatrixProductOf<T>& p) {
  return p.batch > 1 && p.columns <= kWidthOf<T> && p.depth <= kTinyDepth && p.rows <= kTinyDepth && !p.shared_bias;
}

template <class T>
void multiply_tiny(const MatrixProductOf<T>& p, int threads) {
  const int64_t rows = p.rows, depth = p.depth, columns = p.columns;
  const MatrixOf<T> a = p.a, b = p.b;
  parallel(p.batch, threads_for(p.batch * rows * depth * 4, threads), [&](int64_t begin, int64_t end, int) {
    const LanesOf<T> lanes(columns);
    Vector<T> across[kTinyDepth] = {};
    for (int64_t item = begin; item < end; ++item) {
      const T* const right = b.data + item * b.batch_stride;
      for (int64_t k = 0; k < depth; ++k) {
        const T* const row = right + k * b.row_stride;
        Vector<T> made = b.column_stride == 1 ? lanes.load(row) : Vector<T>{};
        for (LaneInteger<T> j = 0; b.column_stride != 1 && j < columns; ++j)
          made = lane_numbers<T>() == j ? broadcast(row[j * b.column_stride]) : made;
        across[k] = made;
      }
      for (int64_t r = 0; r < rows; ++r) {
        const T* const left = a.data + item * a.batch_stride + r * a.row_stride;
        Vector<T> sum{};
        for (int64_t k = 0; k < depth; ++k) sum = madd(broadcast(left[k * a.column_stride]), across[k], sum);
        lanes.store(p.c + (item * rows + r) * columns, sum);
      }
    }
  });
}

// A short batch times a large weight, as nn.Linear lays it out.
template <class T>
bool suits_transposing(const MatrixProductOf<T>& p) {
  constexpr int64_t kMostRows = 64, kLeastRatio = 6;
  return !p.accumulates && p.batch == 1 && p.b.row_stride == 1 && p.rows <= kMostRows &&
         std::min(p.depth, p.columns) >= kLeastRatio * p.rows;
}

// The transpose of C is B's times A's. The weight is then read where it lies, and the batch is packed.
template <class T>
void multiply_transposed(const MatrixProductOf<T>& p, int threads) {
  const int64_t stride = round_up(p.rows, kWidthOf<T>);
  const Scratch result(p.columns * stride * sizeof(T));
  MatrixProductOf<T> flipped;
  flipped.rows = p.columns;
  flipped.depth = p.depth;
  flipped.columns = p.rows;
  flipped.a = {p.b.data, 0, p.b.column_stride, 1};
  flipped.b = {p.a.data, 0, p.a.column_stride, p.a.row_stride};
  flipped.c = reinterpret_cast<T*>(result.data());
  flipped.c_row_stride = stride;
  // The sums and the bias are added in the order of the plain product, which takes over once the weight is packed.
  flipped.has_fixed_depths = true;
  flipped.accumulates = p.shared_bias != nullptr;
  for (int64_t n = 0; p.shared_bias && n < p.columns; ++n) {
    for (int64_t i = 0; i < stride; i += kWidthOf<T>) store(flipped.c + n * stride + i, broadcast(p.shared_bias[n]));
  }
  multiply(flipped, threads);
  parallel(p.columns, threads_for(p.rows * p.columns, threads), [&](int64_t begin, int64_t end, int part) {
    transpose(p.c + begin, p.c_row_stride, flipped.c + begin * stride, stride, p.rows, end - begin);
    p.finish(part, 0, {0, p.rows}, {begin, end});
  });
}

// A matrix times a vector is the vector times the matrix's transpose, which threads can share.
template <class T>
MatrixProductOf<T> with_vector_first(const MatrixProductOf<T>& p) {
  MatrixProductOf<T> flipped = p;
  flipped.a = {nullptr, p.b.batch_stride, 0, p.b.row_stride};
  flipped.b = {nullptr, p.a.batch_stride, p.a.column_stride, p.a.row_stride};
  std::swap(flipped.rows, flipped.columns);
  return flipped;
}

// T is the compute type.
template <class T>
MatrixProductOf<T> shape_of(const Task& task) {
  const auto matrix = [](const View& view) {
    const size_t rank = view.rank();
    return MatrixOf<T>{nullptr, rank == 3 ? view.strides[0] : 0, view.strides[rank - 2], view.strides[rank - 1]};
  };
  const View& a = task.inputs[0].view;
  const View& b = task.inputs[1].view;
  MatrixProductOf<T> shape;
  shape.batch = a.rank() == 3 ? a.sizes[0] : 1;
  shape.rows = a.sizes[a.rank() - 2];
  shape.depth = a.sizes.back();
  shape.columns = b.sizes.back();
  shape.a = matrix(a);
  shape.b = matrix(b);
  shape.c_batch_stride = shape.rows * shape.columns;
  shape.c_row_stride = shape.columns;
  shape.item_rows = shape.rows;
  shape.accumulates = task.op() == Op::AddMatMul;
  shape.has_fixed_depths = suits_transposing(shape);
  return shape;
}

bool multiplies_words(const Task& task) {
  const DType dtype = task.inputs[0].view.dtype;
  if (dtype != task.inputs[1].view.dtype || item_size(dtype) >= int64_t{sizeof(float)}) return false;
  const MatrixProduct p = shape_of<float>(task);
  return suits_words(p, dtype) && (dtype == DType::I8 || (p.rows > kFewRows && p.columns > 1));
}

template <class T>
Kernel product_kernel(const Task& task, const InputAliases& aliases) {
  MatrixProductOf<T> shape = shape_of<T>(task);
  const DType a_dtype = task.inputs[0].view.dtype, b_dtype = task.inputs[1].view.dtype;
  const Range all_rows{0, shape.batch * shape.rows};
  const Range all_columns{0, shape.columns};
  const bool has_bias = task.anchor_inputs() > 2;
  const bool in_words = multiplies_words(task);
  const int first =
      shape.columns == 1 && !has_bias && !in_words && a_dtype == b_dtype && has_few_rows(with_vector_first(shape));
  if (first) shape = with_vector_first(shape);
  return with_epilogue(task, aliases, [=](const Arguments& arguments, Epilogue& epilogue) {
    char* const left = arguments.inputs[first];
    char* const right = arguments.inputs[1 - first];
    MatrixProductOf<T> product = shape;
    product.a.data = reinterpret_cast<T*>(left);
    product.b.data = reinterpret_cast<T*>(right);
    product.c = reinterpret_cast<T*>(arguments.outputs[0]);
    if (has_bias) product.shared_bias = reinterpret_cast<T*>(arguments.inputs[2]);
    product.epilogue = &epilogue;
    if (arguments.has_packed_weight) product.packed_b = product.b.data;
    if constexpr (std::is_same_v<T, float>) {
      if (in_words) return multiply_words(product, b_dtype, left, right, arguments.threads);
    }
    if (item_size(b_dtype) == sizeof(T) && are_tiny(product)) {
      multiply_tiny(product, arguments.threads);
      epilogue.run_on_all(all_rows, all_columns);
      return;
    }
    const bool few_rows = has_few_rows(product, b_dtype);
    const bool widens = few_rows && item_size(a_dtype) < int64_t{sizeof(T)};
    const Scratch wide(widens ? product.batch * product.rows * product.depth * sizeof(T) : 0);
    if constexpr (std::is_same_v<T, float>) {
      if (b_dtype != DType::F32 && !few_rows)
        return multiply(NarrowProduct(product, a_dtype, left, b_dtype, right), arguments.threads);
      if (widens) widen_rows(product, a_dtype, left, wide);
      if (!few_rows && is_tall(product, arguments.threads)) {
        multiply_tall(product, arguments.threads);
        return epilogue.run_on_all(all_rows, all_columns);
      }
    }
    if (few_rows) {
      multiply_few_rows(product, right, b_dtype, arguments.threads);
      return epilogue.run_on_all(all_rows, all_columns);
    }
    if (suits_transposing(product) && !product.packed_b) return multiply_transposed(product, arguments.threads);
    multiply(product, arguments.threads);
  });
}

}  // namespace

void widen_rows(MatrixProduct& p, DType dtype, const char* a, const Scratch& wide) {
  for (int64_t item = 0; item < p.batch; ++item) {
    load_loop(dtype)(floats(wide.data()) + item * p.rows * p.depth, a + item * p.a.batch_stride * item_size(dtype),
                     {p.a.row_stride, p.a.column_stride}, p.rows, p.depth);
  }
  p.a = {floats(wide.data()), p.rows * p.depth, p.depth, 1};
}

WeightFormat matmul_weight_format(const Task& task) {
  const DType dtype = task.inputs[1].view.dtype;
  const MatrixProduct p = shape_of<float>(task);
  if (p.batch == 1 && multiplies_words(task)) return words_format(p, dtype);
  if (dtype != DType::F32 || p.batch > 1 || p.columns == 1 || has_few_rows(p) || is_tall(p, 1)) return {};
  return {kPanel, p.columns, 1, p.depth, p.b.column_stride, 0, p.b.row_stride};
}

Kernel add_matmul_kernel(const Task& task, const InputAliases& aliases) { return matmul_kernel(task, aliases); }

Kernel matmul_kernel(const Task& task, const InputAliases& aliases) {
  return (task.inputs[0].view.dtype == DType::F64 ? product_kernel<double> : product_kernel<float>)(task, aliases);
}

}  // namespace singa::cpu::SINGA_ISA
