// Products with a weight of 8-bit or 4-bit codes in groups. The weights are made in registers for a few rows, and else
// a block at a time, as it is packed.
#include "cpu/kernels/matmul/dots.h"

namespace singa::cpu::SINGA_ISA {
namespace {

using Codes = Quantization::Codes;
using Zeros = Quantization::Zeros;

// These load the codes of a row from position k on, as floats.
template <class Byte>
struct ByteCodes {
  static constexpr int64_t kPerByte = 1;

  SINGA_INLINE static Vec load(const uint8_t* row, int64_t k, Lanes lanes) {
    return load_widened<void>(reinterpret_cast<const Byte*>(row) + k, lanes);
  }
};

constexpr int word_of_lane(int lane) { return lane / 8; }

struct NibbleCodes {
  static constexpr int64_t kPerByte = 2;

  SINGA_INLINE static Vec load(const uint8_t* row, int64_t k, Lanes lanes) {
    int64_t bits = 0;
    if (lanes.count() == kWidth) {
      std::memcpy(&bits, row + k / 2, kWidth / 2);
    } else {
      std::memcpy(&bits, row + k / 2, lanes.count() / 2);
    }
    const IntVec pairs = reinterpret_cast<IntVec>(broadcast(bits));
    const IntVec words = shuffle<int32_t, word_of_lane>(pairs, pairs);
    return __builtin_convertvector(words >> (lane_numbers<float>() % 8 * 4) & 15, Vec);
  }
};

// With `kOffsets`, the zero is added afterwards.
template <bool kOffsets, bool kRounds>
SINGA_INLINE Vec weight_of(Vec code, Vec scale, Vec zero) {
  const Vec weight = kOffsets ? madd(code - 8.f, scale, zero) : (code - zero) * scale;
  if (!kRounds) return weight;
  const IntVec bits = reinterpret_cast<IntVec>(weight);  // a NaN that came from bfloat16 stays one
  return reinterpret_cast<Vec>((bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff);
}

// The scales or the zeros.
struct PerGroup {
  explicit PerGroup(const View& view)
      : widen(widening_loop(view.dtype)), item(item_size(view.dtype)), strides{view.strides[0], view.strides[1]} {}

  // As [column][group].
  void read(float* to, Range columns, Range groups) const {
    widen(to, data + item * (columns.begin * strides.row + groups.begin * strides.column), strides, columns.size(),
          groups.size());
  }

  LoadLoop widen;
  int64_t item;
  TileStrides strides;
  const char* data = nullptr;
};

struct QuantizedProduct final : MatrixProduct {
  explicit QuantizedProduct(const Task& task)
      : rule(task.operation.attributes.as<Quantization>()),
        is_signed(task.inputs[1].view.dtype == DType::I8),
        scales(task.inputs[2].view),
        zeros(task.inputs[3].view),
        groups(task.inputs[2].view.sizes[1]),
        codes_panel(2 * task.inputs[1].view.sizes.back()) {
    const View& left = task.inputs[0].view;
    rows = item_rows = left.sizes[0];
    depth = left.sizes[1];
    columns = c_row_stride = task.outputs[0].view.sizes[1];
    a = {nullptr, 0, left.strides[0], left.strides[1]};
    group_size = depth / groups;
    depth_unit = rule.codes == Codes::Nibbles ? 2 : 1;
    packing_cost = 1;
  }

  // Calls body<Codes, kOffsets, kRounds>() for a weight that lies by rows.
  template <class Body>
  void with_form(const Body& body) const {
    if (rule.codes == Codes::Nibbles) {
      return rule.zeros == Zeros::After ? body.template operator()<NibbleCodes, true, false>()
                                        : body.template operator()<NibbleCodes, false, false>();
    }
    const auto of_bytes = [&]<class Source>(Source) {
      rule.rounds ? body.template operator()<Source, false, true>() : body.template operator()<Source, false, false>();
    };
    is_signed ? of_bytes(ByteCodes<int8_t>()) : of_bytes(ByteCodes<uint8_t>());
  }

  void read_groups(float* scale, float* zero, Range some, Range wanted) const {
    scales.read(scale, some, wanted);
    rule.zeros == Zeros::None ? void(std::fill_n(zero, some.size() * wanted.size(), 0.f))
                              : zeros.read(zero, some, wanted);
  }

  void pack(int64_t, Range depths, Range some, float*, Panels panels) const override {
    constexpr int64_t kChunk = 64;
    alignas(64) float wide[kPanel * kChunk], scale[kPanel] = {}, zero[kPanel] = {};
    for (int64_t n = some.begin; n < some.end; n += kPanel) {
      const Range panel{n, std::min(some.end, n + kPanel)};
      for (int64_t k = depths.begin, height; k < depths.end; k += height) {
        const int64_t group = k / group_size;
        height = std::min({kChunk, depths.end - k, (group + 1) * group_size - k});
        read_groups(scale, zero, panel, {group, group + 1});
        const Panels chunk{panels.at(k - depths.begin, n - some.begin), height};
        if (rule.codes == Codes::Panels) {
          expand_panel(chunk, k, panel, scale, zero);
          continue;
        }
        with_form([&]<class Source, bool kOffsets, bool kRounds>() {
          for (int64_t j = 0; j < panel.size(); ++j) {
            const uint8_t* const row = codes + (n + j) * depth / Source::kPerByte;
            for_vectors(height, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
              store(wide + j * kChunk + i, weight_of<kOffsets, kRounds>(Source::load(row, k + i, lanes),
                                                                        broadcast(scale[j]), broadcast(zero[j])));
            });
          }
        });
        chunk.fill({wide, 0, 1, kChunk}, panel.size());
      }
    }
  }

  // A vector of columns lies within one half of a panel of codes.
  void expand_panel(Panels chunk, int64_t k, Range some, const float* scale, const float* zero) const {
    const int64_t half = codes_panel / 2;
    for (int64_t j = 0; j < some.size(); j += kWidth) {
      const int64_t column = some.begin + j;
      const uint8_t* from = codes + (column / codes_panel * depth + k) * half + column % half;
      const int32_t shift = column % codes_panel < half ? 0 : 4;
      const Vec factor = load(scale + j), offset = load(zero + j);
      for (int64_t i = 0; i < chunk.depth; ++i, from += half) {
        const IntVec bytes = __builtin_convertvector(load_widened<void>(from, Lanes(kWidth)), IntVec);
        store(chunk.at(i, j),
              weight_of<true, false>(__builtin_convertvector(bytes >> shift & 15, Vec), factor, offset));
      }
    }
  }

  Quantization rule;
  bool is_signed;
  PerGroup scales, zeros;
  int64_t groups, group_size, codes_panel;
  const uint8_t* codes = nullptr;
};

template <class Source, bool kOffsets, bool kRounds>
void by_dots(const QuantizedProduct& p, int threads) {
  constexpr int kTogether = kDotColumns<float>;
  constexpr int64_t kColumnsRead = 16;  // whose scales and zeros are widened at once
  const int64_t row_bytes = p.depth / Source::kPerByte, groups = p.groups, size = p.group_size;
  const int64_t ahead = kTogether * ceil_div(kDotBytesAhead, kTogether * row_bytes) * row_bytes;
  const int64_t groups_in_piece = ceil_div(kDotPiece, size);
  threads = threads_for(p.columns * p.depth, threads);
  const Workspace workspace(2 * kColumnsRead * groups * sizeof(float), threads);
  parallel(ceil_div(p.columns, kColumnsRead), threads, [&](int64_t begin, int64_t end, int part) {
    float* const scales = floats(workspace[part]);
    float* const zeros = scales + kColumnsRead * groups;
    for (int64_t first = begin * kColumnsRead; first < std::min(p.columns, end * kColumnsRead); first += kTogether) {
      if (first % kColumnsRead == 0)
        p.read_groups(scales, zeros, {first, std::min(p.columns, first + kColumnsRead)}, {0, groups});
      const uint8_t* rows[kTogether];
      int64_t at[kTogether];
      for (int j = 0; j < kTogether; ++j) {
        const int64_t column = std::min(first + j, p.columns - 1);
        rows[j] = p.codes + column * row_bytes;
        at[j] = column % kColumnsRead * groups;
      }
      for_dot_rows(p.rows, [&]<int R>(int64_t row) __attribute__((always_inline)) {
        Dots<float, R> dots(p, 0, row);
        for (int64_t group = 0; group < groups;) {
          for (const int64_t last = std::min(groups, group + groups_in_piece); group < last; ++group) {
            for_vectors(size, [&](int64_t i, Lanes lanes) __attribute__((always_inline)) {
              const int64_t k = group * size + i;
              dots.add(k, lanes, [&](int j) __attribute__((always_inline)) {
                if (k % (kLineBytes * Source::kPerByte) < kWidth) prefetch_far(rows[j] + k / Source::kPerByte + ahead);
                return weight_of<kOffsets, kRounds>(Source::load(rows[j], k, lanes), broadcast(scales[at[j] + group]),
                                                    broadcast(zeros[at[j] + group]));
              });
            });
          }
          dots.end_piece();
        }
        dots.store(first);
      });
    }
  });
}

}  // namespace

Kernel quantized_matmul_kernel(const Task& task, const InputAliases& aliases) {
  const DType dtype = task.inputs[0].view.dtype;
  const bool has_bias = task.anchor_inputs() > 4;
  return with_epilogue(
      task, aliases, [=, shape = QuantizedProduct(task)](const Arguments& arguments, Epilogue& epilogue) {
        QuantizedProduct p = shape;
        p.a.data = floats(arguments.inputs[0]);
        p.codes = reinterpret_cast<const uint8_t*>(arguments.inputs[1]);
        p.scales.data = arguments.inputs[2];
        p.zeros.data = arguments.inputs[3];
        if (has_bias) p.shared_bias = floats(arguments.inputs[4]);
        p.c = floats(arguments.outputs[0]);
        p.epilogue = &epilogue;
        const Scratch wide(dtype != DType::F32 || p.a.column_stride != 1 ? p.rows * p.depth * sizeof(float) : 0);
        if (wide) widen_rows(p, dtype, arguments.inputs[0], wide);
        if (p.rows > kFewRowsOfNarrow || p.rule.codes == Codes::Panels) return multiply(p, arguments.threads);
        p.with_form([&]<class Source, bool kOffsets, bool kRounds>() {
          by_dots<Source, kOffsets, kRounds>(p, arguments.threads);
        });
        epilogue.run_on_all({0, p.rows}, {0, p.columns});
      });
}

}  // namespace singa::cpu::SINGA_ISA
