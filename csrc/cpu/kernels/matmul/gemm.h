// The matrix product C = A B (+ bias), of floats or doubles, behind matmul and the convolutions.
//
// A block of B, sized for the second-level cache, is packed into panels of kPanel columns. Strips
// of kStrip rows of A then pass over it, each holding a kStrip x kPanel tile of C in registers.
// A is read where it lies, through one pointer per row, so that a convolution needs no im2col.
#pragma once

#include "cpu/kernels/elementwise/epilogue.h"

namespace singa::cpu::SINGA_ISA {

// 24 accumulators of 32 registers, or 12 of 16.
constexpr int kStrip = 6;
constexpr int kPanelVectors = kRegisters / 8;
template <class T>
constexpr int64_t kPanelOf = kPanelVectors * kWidthOf<T>;
// Strips are asked for in groups of this many, so that a packed A can use whole cache lines.
constexpr int kStripGroup = 8;

// A part of the inner dimension along which each row of a strip advances by a fixed step.
template <class T>
struct RunOf {
  const T* rows[kStrip];
  int64_t first;  // its first row in the packed block of B
  int64_t length;
};

template <class T>
struct StripOf {
  RunOf<T>* runs;  // room for ProductOf::depth_unit of them
  int run_count;
  int64_t step;
  // Runs of A that a later strip needs, to be asked for while this one is multiplied.
  struct Ahead {
    const T* data;
    int64_t runs, stride, length;
  } ahead{};
};

template <class T>
struct MatrixOf {
  const T* data;
  int64_t batch_stride, row_stride, column_stride;
};

struct Shape3 {
  int64_t rows, depth, columns;
};

// A block of B as panels: `depth` rows of kPanel columns each.
template <class T>
struct PanelsOf {
  T* data;
  int64_t depth;

  T* at(int64_t row, int64_t column) const {
    return data + (column / kPanelOf<T> * depth + row) * kPanelOf<T> + column % kPanelOf<T>;
  }

  // Zeros the last vector of each row, if the columns end within it. Call it before filling them.
  void clear_tail(int64_t columns) const {
    for (int64_t k = 0; columns % kWidthOf<T> != 0 && k < depth; ++k)
      store(at(k, columns / kWidthOf<T> * kWidthOf<T>), Vector<T>{});
  }

  void fill(const MatrixOf<T>& matrix, int64_t columns) const { fill(matrix, depth, columns); }
  void fill(const MatrixOf<T>& matrix, int64_t rows, int64_t columns) const;

  // Copies part of a row; a null source stands for zeros.
  SINGA_INLINE void put(int64_t row, int64_t column, const T* source, int64_t count) const {
    for (int64_t done = 0; done < count;) {
      T* to = at(row, column + done);
      const int64_t piece = std::min(count - done, kPanelOf<T> - (column + done) % kPanelOf<T>);
      for (int64_t i = 0; i < piece; i += kWidthOf<T>) {
        const LanesOf<T> lanes(piece - i);
        lanes.store(to + i, source ? lanes.load(source + done + i) : Vector<T>{});
      }
      done += piece;
    }
  }
};

template <class T>
struct TileTable;

// `batch` independent products. Subclasses say where their operands lie.
template <class T>
struct ProductOf {
  int64_t batch = 1, rows = 0, columns = 0, depth = 0;
  int64_t depth_unit = 1;     // the inner dimension may be cut only at multiples of this
  bool accumulates = false;   // adds to C, and takes no bias
  double packing_cost = 0.5;  // cycles per element of B
  int64_t staged_rows = 0;
  const TileTable<T>* tiles = nullptr;  // if its arithmetic is not that of T
  // The inner dimension is then cut by its length alone, so that the transposed product gives the same bits.
  bool has_fixed_depths = false;
  // All of B as panels, if it has been packed before. Their rows go by tap, where a unit of depth has several.
  const T* packed_b = nullptr;
  int64_t packed_batch_stride = 0;

  // How far apart the products' results lie in the epilogue's matrix.
  int64_t item_rows = 0, item_columns = 0;
  Epilogue* epilogue = nullptr;

  void finish(int part, int64_t item, Range r, Range c) const {
    const int64_t down = item * item_rows, across = item * item_columns;
    if (epilogue) (*epilogue)(part, {r.begin + down, r.end + down}, {c.begin + across, c.end + across});
  }

  SINGA_INLINE void prefetch_for_finish(int64_t item, Range r, Range c) const {
    const int64_t down = item * item_rows, across = item * item_columns;
    if (epilogue) epilogue->prefetch({r.begin + down, r.end + down}, {c.begin + across, c.end + across});
  }

  // `staging` holds `staged_rows` rows of these columns and one vector more.
  virtual void pack(int64_t item, Range depths, Range columns, T* staging, PanelsOf<T> panels) const = 0;
  // Describes strip `index` of the group that starts at `group.begin`. `scratch` holds
  // kStripGroup * 8 elements for each unit of depth and two more, and keeps them through the group.
  virtual void describe(int64_t item, Range group, int index, Range depths, T* scratch, StripOf<T>& strip) const = 0;
  virtual void locate_output(int64_t item, int64_t row, int count, T** pointers) const = 0;
  virtual const T* bias(int64_t item) const = 0;

 protected:
  ~ProductOf() = default;
};

template <class T>
void multiply(const ProductOf<T>& product, int threads);

// A product of strided matrices into rows of a fixed stride.
template <class T>
struct MatrixProductOf : ProductOf<T> {
  MatrixOf<T> a{}, b{};
  T* c = nullptr;
  int64_t c_batch_stride = 0, c_row_stride = 0;
  const T* shared_bias = nullptr;

  void pack(int64_t item, Range depths, Range columns, T* staging, PanelsOf<T> panels) const override;
  void describe(int64_t item, Range group, int index, Range depths, T* scratch, StripOf<T>& strip) const override;
  void locate_output(int64_t item, int64_t row, int count, T** pointers) const override;
  const T* bias(int64_t) const override { return shared_bias; }
};

constexpr int64_t kFewRows = 4;
// A narrow B takes longer to pack, and each vector of it that is widened serves several rows.
constexpr int64_t kFewRowsOfNarrow = 16;
template <class T>
bool has_few_rows(const MatrixProductOf<T>& product, DType b_dtype = DType::F32);
// B may be of bytes or 16-bit floats, so its elements are given apart. It runs no epilogue.
template <class T>
void multiply_few_rows(const MatrixProductOf<T>& product, const void* b, DType dtype, int threads);

// Every kernel but matmul multiplies floats only.
constexpr int64_t kPanel = kPanelOf<float>;
using Run = RunOf<float>;
using Strip = StripOf<float>;
using Matrix = MatrixOf<float>;
using Panels = PanelsOf<float>;
using Product = ProductOf<float>;
using MatrixProduct = MatrixProductOf<float>;

// A product whose factors are both bfloat16 or both int8, on the processor's dot-product instructions. A's and B's
// strides count those elements, and their own pointers are given apart. The results of int8 are int32.
bool suits_words(const MatrixProduct& product, DType dtype);
WeightFormat words_format(const MatrixProduct& product, DType dtype);
void multiply_words(const MatrixProduct& product, DType dtype, const char* a, const char* b, int threads);

// Whether A is the transpose of a tall matrix and B is one, and the result is small. The product runs no epilogue.
bool is_tall(const MatrixProduct& product, int threads);
void multiply_tall(const MatrixProduct& product, int threads);

// Puts a contiguous float copy of the product's A, which is of `dtype`, in its place.
void widen_rows(MatrixProduct& product, DType dtype, const char* a, const Scratch& wide);

// On the calling thread, with operands that are in cache. B's rows lie `b_stride` apart, and are whole vectors.
void multiply_cached(const Matrix& a, const float* b, int64_t b_stride, Shape3 shape, float* c, int64_t c_stride,
                     bool accumulate);

// The same for a B of panels. The shape may take less than all of it.
void multiply_packed(const Matrix& a, Panels b, Shape3 shape, float* c, int64_t c_stride, bool accumulate);

}  // namespace singa::cpu::SINGA_ISA
