// Convolution and its gradients as implicit matrix products, one for each group.
#include "cpu/kernels/conv/correlation.h"
#include "graph/ir/program.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Rows are pixels, columns are filters. A block of the depth is a range of channels under all
// taps, ordered by tap, then channel. Pixels in the padding read a row of zeros.
struct ConvProduct final : Product {
  ConvProduct(const Correlation& correlation) : c(correlation) {
    batch = c.groups;
    rows = c.pixels();
    columns = c.filters;
    depth = c.tap_count() * c.channels;
    depth_unit = std::max<int64_t>(1, c.tap_count());
    packing_cost = 2;
  }

  void pack(int64_t group, Range depths, Range filters, float*, Panels panels) const override {
    const int64_t channels = depths.size() / depth_unit;
    const int64_t stride = c.weight_filter;
    const float* block = weight + group * c.weight_group + depths.begin / depth_unit * c.weight_channel;
    for (int64_t f = 0; f < filters.size(); f += kWidth) {
      const int64_t count = std::min<int64_t>(kWidth, filters.size() - f);
      const float* first = block + (filters.begin + f) * stride;
      if (c.weight_channel == 1) {
        for (int64_t t = 0; t < c.tap_count(); ++t)
          transpose(panels.at(t * channels, f), kPanel, first + c.taps[t].weight, stride, channels, count);
        continue;
      }
      float* const panel = panels.at(0, f);
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t t = 0; t < c.tap_count(); ++t) {
          const float* from = first + channel * c.weight_channel + c.taps[t].weight;
          float* to = panel + (t * channels + channel) * kPanel;
#pragma GCC unroll 4
          for (int64_t j = 0; j < count; ++j) to[j] = from[j * stride];
        }
      }
    }
  }

  void describe(int64_t group, Range strips, int index, Range depths, float*, Strip& strip) const override {
    const int64_t channels = depths.size() / depth_unit;
    const int64_t row = strips.begin + index * kStrip;
    const float* block = in + group * c.channels + depths.begin / depth_unit;
    Correlation::Pixel pixels[kStrip], next = c.pixel(row);
    const float* origins[kStrip];
    bool interior = true;
    for (int r = 0; r < kStrip; ++r) {
      pixels[r] = next;
      origins[r] = block + c.in_offset(next);
      interior &= c.is_interior(next);
      if (row + r + 1 < strips.end) c.advance(next);
    }
    if (interior && channels == c.channels) {
      for (const Correlation::Span& span : c.spans) {
        Run& run = strip.runs[strip.run_count++];
        for (int r = 0; r < kStrip; ++r) run.rows[r] = origins[r] + span.offset;
        run.first = span.first_tap * channels;
        run.length = span.taps * channels;
      }
      return;
    }
    for (int64_t t = 0; t < c.tap_count(); ++t) {
      Run& run = strip.runs[strip.run_count];
      const int64_t offset = c.tap_offset(c.taps[t]);
      bool any = false;
      for (int r = 0; r < kStrip; ++r) {
        const bool inside = interior || c.reads(pixels[r], c.taps[t]);
        run.rows[r] = inside ? origins[r] + offset : zeros;
        any |= inside;
      }
      run.first = t * (packed_b ? c.channels : channels);
      run.length = channels;
      strip.run_count += any;
    }
  }

  void locate_output(int64_t group, int64_t row, int count, float** pointers) const override {
    Correlation::Pixel pixel = c.pixel(row);
    for (int r = 0; r < count; ++r, c.advance(pixel)) pointers[r] = out + c.out_offset(pixel) + group * c.filters;
  }

  const float* bias(int64_t group) const override { return biases ? biases + group * c.filters : nullptr; }

  const Correlation& c;
  const float *in = nullptr, *weight = nullptr, *biases = nullptr, *zeros = nullptr;
  float* out = nullptr;
};

// Rows are filters, columns are (tap, channel), and the depth runs over pixels. B is the only
// unfolded form of the input, one cache-sized block at a time.
struct WeightGradProduct final : MatrixProduct {
  static constexpr int64_t kStagedPixels = 16;

  WeightGradProduct(const Correlation& correlation, const float* input, const float* output_grad, float* result)
      : geometry(correlation), in(input) {
    batch = geometry.groups;
    rows = geometry.filters;
    columns = geometry.tap_count() * geometry.channels;
    depth = geometry.pixels();
    a = {output_grad, geometry.filters, 1, geometry.out.channels};
    c = result;
    c_batch_stride = rows * columns;
    c_row_stride = columns;
    staged_rows = kStagedPixels;
  }

  void pack(int64_t group, Range pixels, Range wanted, float* staged, Panels panels) const override {
    const Correlation& g = geometry;
    if (g.is_pointwise())
      return panels.fill({in + pixels.begin * g.channels + wanted.begin, 0, g.channels, 1}, wanted.size());
    if (g.channels % kWidth == 0) {
      return unfold(group, pixels, wanted, [&](int64_t k, int64_t column, const float* source, int64_t count) {
        panels.put(k, column, source, count);
      });
    }
    // Other runs would straddle vectors and panels. They are laid end to end first, a whole vector at a time.
    const int64_t stride = wanted.size() + kWidth;
    for (int64_t first = pixels.begin; first < pixels.end; first += kStagedPixels) {
      const Range some{first, std::min(pixels.end, first + kStagedPixels)};
      unfold(group, some, wanted, [&](int64_t k, int64_t column, const float* source, int64_t count) {
        for (int64_t i = 0; i < count; i += kWidth)
          store(&staged[k * stride + column + i], source ? Lanes(count - i).load(source + i) : Vec{});
      });
      Panels{panels.at(first - pixels.begin, 0), panels.depth}.fill({staged, 0, stride, 1}, some.size(), wanted.size());
    }
  }

  // Calls put(row, column, source, count) for the runs of a block of B, from left to right. Null stands for zeros.
  template <class Put>
  SINGA_INLINE void unfold(int64_t group, Range pixels, Range wanted, const Put& put) const {
    const Correlation& g = geometry;
    const Range taps{wanted.begin / g.channels, ceil_div(wanted.end, g.channels)};
    Correlation::Pixel pixel = g.pixel(pixels.begin);
    for (int64_t k = 0; k < pixels.size(); ++k, g.advance(pixel)) {
      const float* origin = in + group * g.channels + g.in_offset(pixel);
      const auto put_taps = [&](int64_t first_tap, int64_t tap_count, const float* source) {
        const int64_t start = first_tap * g.channels;
        const int64_t begin = std::max(start, wanted.begin);
        const int64_t end = std::min(start + tap_count * g.channels, wanted.end);
        put(k, begin - wanted.begin, source ? source + (begin - start) : nullptr, end - begin);
      };
      if (g.is_interior(pixel)) {
        for (const Correlation::Span& span : g.spans) put_taps(span.first_tap, span.taps, origin + span.offset);
      } else {
        for (int64_t t = taps.begin; t < taps.end; ++t)
          put_taps(t, 1, g.reads(pixel, g.taps[t]) ? origin + g.tap_offset(g.taps[t]) : nullptr);
      }
    }
  }

  const Correlation& geometry;
  const float* in;
};

void correlate(const Correlation& c, const float* in, Filters weight, const float* bias, float* out, const float* zeros,
               Epilogue& epilogue, int threads) {
  if (suits_winograd(c) && winograd(c, in, weight, bias, out, epilogue, threads)) return;
  if (c.is_pointwise()) {
    MatrixProduct product;
    product.rows = c.pixels();
    product.columns = c.filters;
    product.depth = c.channels;
    product.a = {in, 0, c.channels, 1};
    product.packed_b = weight.are_packed ? weight.data : nullptr;
    product.b = {weight.data + c.taps[0].weight, 0, c.weight_channel, c.weight_filter};
    product.c = out;
    product.c_row_stride = c.filters;
    product.shared_bias = bias;
    product.epilogue = &epilogue;
    if (!has_few_rows(product)) return multiply(product, threads);
    multiply_few_rows(product, product.b.data, DType::F32, threads);
    return epilogue.run_on_all({0, c.pixels()}, {0, c.filters});
  }
  ConvProduct product(c);
  product.in = in;
  product.weight = weight.data;
  product.packed_b = weight.are_packed ? weight.data : nullptr;
  product.biases = bias;
  product.zeros = zeros;
  product.out = out;
  product.epilogue = &epilogue;
  product.item_columns = c.filters;
  multiply(product, threads);
}

// The pixels of an input gradient that lie between the taps of a wide stride. They get the bias, or zero.
class UnreachedPixels {
 public:
  UnreachedPixels(const View& result, const Window& window)
      : image_(result),
        stride_y_(window.stride[0]),
        stride_x_(window.stride[1]),
        down_(reached_phases(window, 0, image_.height)),
        across_(reached_phases(window, 1, image_.width)) {}

  void fill(float* out, const float* bias, int threads) const {
    if (std::ssize(down_) == std::min(stride_y_, image_.height) &&
        std::ssize(across_) == std::min(stride_x_, image_.width))
      return;
    const int64_t rows = image_.batch * image_.height;
    const int64_t line = image_.offset(0, 1, 0);
    parallel(rows, threads_for(rows * line, threads), [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row)
        fill_row(out + row * line, bias, std::ranges::binary_search(down_, row % image_.height % stride_y_));
    });
  }

 private:
  void fill_row(float* row, const float* bias, bool is_reached) const {
    int64_t x = 0;
    const auto fill_up_to = [&](int64_t end) {
      end = std::min(end, image_.width);
      if (!bias && x < end) std::fill(row + x * image_.channels, row + end * image_.channels, 0.f);
      for (; bias && x < end; ++x) std::copy_n(bias, image_.channels, row + x * image_.channels);
    };
    for (int64_t start = 0; is_reached && start < image_.width; start += stride_x_) {
      for (int64_t phase : across_) {
        fill_up_to(start + phase);
        x = start + phase + 1;
      }
    }
    fill_up_to(image_.width);
  }

  Image image_;
  int64_t stride_y_, stride_x_;
  std::vector<int64_t> down_, across_;
};

}  // namespace

WeightFormat conv_weight_format(const Task& task) {
  const View& weight = task.inputs[1].view;
  const Dims &sizes = weight.sizes, &strides = weight.strides;
  const int64_t tap_stride = strides[sizes[3] > 1 ? 3 : 2];
  if (sizes[2] > 1 && strides[2] != sizes[3] * tap_stride) return {};
  if (task.outputs[0].view.numel() <= kFewRows * sizes[0]) return {};  // so few pixels read the plain weight
  const bool is_depthwise = singa::is_depthwise(task);
  const Window window = task.operation.attributes.as<Window>();
  if (!is_depthwise && window.groups > 1) return {};
  if (suits_few_channels_forward(Correlation::forward(task.inputs[0].view, weight, task.outputs[0].view, window)))
    return {};
  const int64_t taps = sizes[2] * sizes[3];
  return {is_depthwise ? kWidth : kPanel,
          sizes[0],
          taps,
          sizes[1],
          strides[0],
          tap_stride,
          strides[1],
          !is_depthwise && taps == 9 ? are_unmasked : nullptr};
}

Kernel conv_kernel(const Task& task, const InputAliases& aliases) {
  const Window window = task.operation.attributes.as<Window>();
  const View& input = task.inputs[0].view;
  const View& weight = task.inputs[1].view;
  const View& output = task.outputs[0].view;
  const std::vector<Correlation> phases = task.op() == Op::Conv
                                              ? std::vector{Correlation::forward(input, weight, output, window)}
                                              : Correlation::backward(input, weight, output, window);
  const bool has_bias = task.anchor_inputs() > 2;
  const auto with_plain_weight = [&](auto run) {
    return with_epilogue(task, aliases, [=](const Arguments& arguments, Epilogue& epilogue) {
      run(floats(arguments.inputs[0]), floats(arguments.inputs[1]), has_bias ? floats(arguments.inputs[2]) : nullptr,
          floats(arguments.outputs[0]), epilogue, arguments.threads);
    });
  };
  if (task.op() == Op::Conv && suits_few_channels_forward(phases[0]))
    return with_plain_weight(std::bind_front(convolve_few_channels, phases[0]));
  if (task.op() == Op::ConvInputGrad && suits_scattering(weight, window) &&
      (phases.size() != 1 || !suits_winograd(phases[0])))
    return with_plain_weight(ScatteredInputGrad{Image(input), Image(output), weight, window});
  std::optional<UnreachedPixels> unreached;
  if (task.op() == Op::ConvInputGrad) unreached.emplace(output, window);
  const std::vector<float> zeros(input.sizes[1] / window.groups);
  return with_epilogue(task, aliases, [=](const Arguments& arguments, Epilogue& epilogue) {
    const float* in = floats(arguments.inputs[0]);
    const Filters filters{floats(arguments.inputs[1]), arguments.has_packed_weight};
    const float* bias = has_bias ? floats(arguments.inputs[2]) : nullptr;
    float* out = floats(arguments.outputs[0]);
    if (unreached) unreached->fill(out, bias, arguments.threads);
    if (!phases.empty() && phases[0].is_depthwise())
      return depthwise(phases, in, filters, bias, out, epilogue, arguments.threads);
    for (const Correlation& phase : phases)
      correlate(phase, in, filters, bias, out, zeros.data(), epilogue, arguments.threads);
  });
}

Kernel conv_weight_grad_kernel(const Task& task, const InputAliases&) {
  const Window window = task.operation.attributes.as<Window>();
  return [c = Correlation::forward(task.inputs[1].view, task.outputs[0].view, task.inputs[0].view, window)](
             const Arguments& arguments) {
    const float* output_grad = floats(arguments.inputs[0]);
    const float* input = floats(arguments.inputs[1]);
    float* result = floats(arguments.outputs[0]);
    if (c.is_depthwise()) return depthwise_weight_grad(c, input, output_grad, result, arguments.threads);
    if (has_few_channels(c)) return few_channels_weight_grad(c, input, output_grad, result, arguments.threads);
    if (suits_winograd_weight_grad(c) && winograd_weight_grad(c, input, output_grad, result, arguments.threads)) return;
    WeightGradProduct product(c, input, output_grad, result);
    product.b = {input, 0, c.channels, 1};
    c.is_pointwise() && is_tall(product, arguments.threads) ? multiply_tall(product, arguments.threads)
                                                            : multiply(product, arguments.threads);
  };
}

Kernel conv_input_grad_kernel(const Task& task, const InputAliases& aliases) { return conv_kernel(task, aliases); }

}  // namespace singa::cpu::SINGA_ISA
