#include "cuda/kernels/image/pooling.h"

#include "cuda/checks.h"
#include "cuda/kernels/host.h"

namespace singa::cuda {
namespace {

// A thread walks a smaller window in about the time that a second launch takes.
constexpr int64_t kSmallestCut = 128;

pool::Parameters shape_of(const Task& task, const View& large, const View& small) {
  pool::Parameters p{};
  p.window = task.operation.attributes.as<Window>();
  p.large = Image::of(large);
  p.small = Image::of(small);
  return p;
}

pool::Parameters with_operands(pool::Parameters p, const Arguments& arguments, char* indices) {
  p.source = as<float>(arguments.inputs[0]);
  p.result = as<float>(arguments.outputs[0]);
  p.indices = as<int64_t>(indices);
  p.pack = pack_size(p.large.channels, p.source, p.result, p.indices);
  return p;
}

// One thread walks each piece and one joins them, so more than the root of the area would not help.
int64_t pieces_for(const pool::Parameters& p) {
  const int64_t area = p.window.kernel[0] == 0
                           ? ceil_div(p.large.height, p.small.height) * ceil_div(p.large.width, p.small.width)
                           : p.window.kernel[0] * p.window.kernel[1];
  if (area < kSmallestCut) return 1;
  return std::clamp<int64_t>(busy_threads() * kPackChannels / p.small.numel(), 1,
                             static_cast<int64_t>(std::sqrt(area)));
}

Kernel forward_kernel(const Task& task) {
  pool::Parameters shape = shape_of(task, task.inputs[0].view, task.outputs[0].view);
  shape.pieces = pieces_for(shape);
  return [shape, is_max = task.op() == Op::MaxPool, pool_windows = function("pool_windows"),
          join = function("join_pool_pieces")](const Arguments& arguments) {
    pool::Parameters p = with_operands(shape, arguments, is_max ? arguments.outputs[1] : nullptr);
    const int64_t count = p.pieces * p.small.numel();
    const Memory values = p.pieces > 1 ? Memory::allocate(count * sizeof(float)) : Memory();
    const Memory indices = p.pieces > 1 && is_max ? Memory::allocate(count * sizeof(int64_t)) : Memory();
    p.piece_values = as<float>(values.data());
    p.piece_indices = as<int64_t>(indices.data());
    launch_over(pool_windows, count / p.pack, p);
    if (p.pieces > 1) launch_over(join, p.small.numel(), p);
  };
}

Kernel gradient_kernel(const Task& task) {
  return [shape = shape_of(task, task.outputs[0].view, task.inputs[0].view), is_max = task.op() == Op::MaxPoolGrad,
          gather = function("pool_gradient"), check = function("check_pool_indices"),
          route = function("route_stray_gradient")](const Arguments& arguments) {
    pool::Parameters p = with_operands(shape, arguments, is_max ? arguments.inputs[1] : nullptr);
    if (!is_max) return launch_over(gather, p.large.numel() / p.pack, p);
    const CheckError error{Error::Kind::Index, "an index is out of bounds for the input's height and width", 0};
    launch_check(arguments, error, [&](Check given) {
      p.check = given;
      launch_over(gather, p.large.numel() / p.pack, p);
      launch_over(check, p.small.numel() / p.pack, p);
      launch_over(route, p.large.batch * p.large.channels, p);
    });
  };
}

}  // namespace

Kernel pool_kernel(const Task& task) {
  return task.op() == Op::MaxPool || task.op() == Op::AvgPool ? forward_kernel(task) : gradient_kernel(task);
}

}  // namespace singa::cuda
