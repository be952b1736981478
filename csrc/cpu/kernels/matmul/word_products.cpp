// Products of bfloat16 with AVX-512 BF16, and of int8 with VNNI. Those instructions take the two or four elements that
// are consecutive along the depth as one 32-bit word, so the product is that of two matrices of words.
#include "cpu/engine.h"
#include "cpu/kernels/matmul/tile.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// A word may have a NaN's bits, or lie at any address.
struct Words : MultiplyAdd {
  SINGA_INLINE static Vec spread(const float* down) {
    int32_t word;
    std::memcpy(&word, down, sizeof word);
    return reinterpret_cast<Vec>(broadcast(word));
  }
};

// The instructions are written out, so that this file needs no flags of its own.
#if defined(__AVX512F__)
struct BFloatPairs : Words {
  SINGA_INLINE static Vec step(Vec down, Vec across, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(down), "v"(across));
    return sum;
  }
};
constexpr const TileTable<float>* kBFloatTiles = &kTileTable<float, BFloatPairs>;
#else
constexpr const TileTable<float>* kBFloatTiles = nullptr;
#endif

#if defined(__AVX2__)
// One factor must be unsigned, so 128 is added to B. The sums start from what takes that out again.
struct ByteQuads : Words {
  SINGA_INLINE static Vec prepare(Vec across) {
    return reinterpret_cast<Vec>(reinterpret_cast<IntVec>(across) ^ static_cast<int32_t>(0x80808080));
  }
  SINGA_INLINE static Vec step(Vec down, Vec across, Vec sum) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(across), "v"(down));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(across), "x"(down));
#endif
    return sum;
  }
  SINGA_INLINE static Vec add(Vec a, Vec b) {
    return reinterpret_cast<Vec>(reinterpret_cast<IntVec>(a) + reinterpret_cast<IntVec>(b));
  }
};
constexpr const TileTable<float>* kByteTiles = &kTileTable<float, ByteQuads>;
#else
constexpr const TileTable<float>* kByteTiles = nullptr;
#endif

template <class Element>
constexpr int64_t kPerWord = sizeof(float) / sizeof(Element);

// Makes `count` words. The elements of one lie `along` apart, and those of the next `across` further on. Only the first
// `present` of each exist, and the rest are zeros.
template <class Element>
void make_words(float* to, const Element* from, int64_t along, int64_t across, int64_t count, int64_t present) {
  const auto run = [&](int64_t step, int64_t elements) __attribute__((always_inline)) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      uint32_t word = 0;
#pragma GCC unroll 4
      for (int64_t e = 0; e < elements; ++e) word |= uint32_t{from[i * step + e * along]} << 8 * sizeof(Element) * e;
      to[i] = math::from_bits(word);
    }
  };
  if (present < kPerWord<Element>) return run(across, present);
  across == 1 ? run(1, kPerWord<Element>) : run(across, kPerWord<Element>);
}

// Whether rows of the depth's elements, this far apart, are rows of words as they lie.
bool lies_in_words(int64_t along, int64_t across, int64_t depth, int64_t per_word) {
  return along == 1 && across % per_word == 0 && depth % per_word == 0;
}

template <class Element>
struct WordProduct final : MatrixProduct {
  static constexpr int64_t kPer = kPerWord<Element>;

  WordProduct(const MatrixProduct& shape, const char* left, const char* right)
      : MatrixProduct(shape),
        elements(shape.depth),
        left(reinterpret_cast<const Element*>(left)),
        right(reinterpret_cast<const Element*>(right)) {
    depth = ceil_div(elements, kPer);
    tiles = kPer == 2 ? kBFloatTiles : kByteTiles;
  }

  void pack(int64_t item, Range depths, Range some, float*, Panels panels) const override {
    const Element* from =
        right + item * b.batch_stride + depths.begin * kPer * b.row_stride + some.begin * b.column_stride;
    if (lies_in_words(b.row_stride, b.column_stride, elements, kPer))
      return panels.fill({reinterpret_cast<const float*>(from), 0, 1, b.column_stride / kPer}, some.size());
    for (int64_t k = 0; k < depths.size(); ++k, from += kPer * b.row_stride) {
      for (int64_t n = 0; n < some.size(); n += kPanel) {
        make_words(panels.at(k, n), from + n * b.column_stride, b.row_stride, b.column_stride,
                   std::min(kPanel, some.size() - n), elements - (depths.begin + k) * kPer);
      }
    }
  }

  void describe(int64_t item, Range group, int index, Range depths, float* scratch, Strip& strip) const override {
    const Element* const from =
        left + item * a.batch_stride + group.begin * a.row_stride + depths.begin * kPer * a.column_stride;
    const int64_t present = elements - depths.begin * kPer;
    Run& run = strip.runs[strip.run_count++] = {{}, 0, depths.size()};
    if (a.column_stride != 1) {
      for (int64_t k = 0; index == 0 && k < depths.size(); ++k) {
        make_words(scratch + k * group.size(), from + k * kPer * a.column_stride, a.column_stride, a.row_stride,
                   group.size(), present - k * kPer);
      }
      for (int r = 0; r < kStrip; ++r) run.rows[r] = scratch + index * kStrip + r;
      strip.step = group.size();
      return;
    }
    for (int64_t r = 0, row = index * kStrip; r < kStrip; ++r, ++row) {
      run.rows[r] = reinterpret_cast<const float*>(from + row * a.row_stride);
      if (present >= depths.size() * kPer || row >= group.size()) continue;
      // The last word would take in what follows the row.
      float* const copy = scratch + r * depths.size();
      copy[depths.size() - 1] = 0;
      std::memcpy(copy, run.rows[r], present * sizeof(Element));
      run.rows[r] = copy;
    }
  }

  int64_t elements;  // of the depth
  const Element *left, *right;
};

void start_sums(const MatrixProduct& p, const int8_t* a, int threads) {
  parallel(p.rows, threads_for(p.rows * (p.depth + p.columns), threads), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      int32_t sum = 0;
      const int64_t depth = p.depth, step = p.a.column_stride;
      const int8_t* const terms = a + row * p.a.row_stride;
      for (int64_t k = 0; k < depth; ++k) sum += terms[step == 1 ? k : k * step];
      std::fill_n(reinterpret_cast<int32_t*>(p.c) + row * p.c_row_stride, p.columns, -128 * sum);
    }
  });
}

}  // namespace

bool suits_words(const MatrixProduct& p, DType dtype) {
  // Other layouts of B would be packed an element at a time.
  const bool packs_well = p.b.column_stride == 1 || lies_in_words(p.b.row_stride, p.b.column_stride, p.depth, 2);
  return dtype == DType::I8 || (dtype == DType::BF16 && dot_products(32 * kWidth).of_bfloats && packs_well);
}

WeightFormat words_format(const MatrixProduct& p, DType dtype) {
  const int64_t per_word = sizeof(float) / item_size(dtype);
  if (!lies_in_words(p.b.row_stride, p.b.column_stride, p.depth, per_word)) return {};
  return {kPanel, p.columns, 1, p.depth / per_word, p.b.column_stride / per_word, 0, 1};
}

void multiply_words(const MatrixProduct& shape, DType dtype, const char* a, const char* b, int threads) {
  if (dtype == DType::BF16) return multiply(WordProduct<uint16_t>(shape, a, b), threads);
  start_sums(shape, reinterpret_cast<const int8_t*>(a), threads);
  WordProduct<uint8_t> product(shape, a, b);
  product.accumulates = true;
  product.has_fixed_depths = true;  // or partial results would be added as floats
  multiply(product, threads);
}

}  // namespace singa::cpu::SINGA_ISA
