#include "cpu/kernels/matmul/gemm.h"

#include <bit>
#include <numeric>

#include "cpu/kernels/matmul/tile.h"

namespace singa::cpu::SINGA_ISA {
namespace {

// Multiply-adds below which a second thread does not pay.
constexpr int64_t kProductGrain = 1 << 18;
// A block is at least this deep, so that passes over C are rare, and at most that, so that a
// running sum stays short and a strip of A stays in the first-level cache.
template <class T>
constexpr int64_t kLeastDepth = 2048 / sizeof(T);
template <class T>
constexpr int64_t kMostDepth = 3 * kLeastDepth<T>;
// With this many rows for each cycle that packing an element takes, packing is about 1% of a job.
constexpr int64_t kRowsPerPacking = 2048;
// A tile that is no deeper than this is over before its own request for C is answered.
constexpr int64_t kShallow = 128;
constexpr int64_t kBytesOfCAhead = 6 << 10;
constexpr int64_t kJobsPerThread = 12;
// With no more rows, a packed B takes much of the time to arrive. Its blocks are small, since nothing hides the first.
constexpr int64_t kShortRows = 256;

template <class T>
SINGA_INLINE void run_tile(const TileJob<T>& job, int64_t height, const TileTable<T>* other = nullptr) {
  const TileTable<T>& table = other ? *other : kTileTable<T, MultiplyAdd>;
  if (height < kStrip || job.width < kPanelOf<T>)
    return table.partial[(height - 1) * kPanelVectors + (job.width - 1) / kWidthOf<T>](job);
  if (job.share < job.shares) return table.streaming(job);
  other ? other->whole(job) : multiply_tile<T, MultiplyAdd, kStrip, kPanelVectors, false>(job);
}

// Part `index` of `parts`, cut at multiples of `unit`.
Range share(int64_t size, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = ceil_div(size, unit);
  return {std::min(size, split_point(units, parts, index) * unit),
          std::min(size, split_point(units, parts, index + 1) * unit)};
}

// How many threads share each dimension of one product, and the size of their blocks of B.
struct Partition {
  int64_t rows = 1, columns = 1, depths = 1;
  int64_t block_columns = 0, block_depth = 0;

  template <class T>
  Partition(const ProductOf<T>& p, int64_t parts) {
    const int64_t budget = cache_budget_bytes() / sizeof(T);
    const auto largest = [](int64_t size, int64_t unit, int64_t count) { return share(size, unit, count, 0).size(); };
    // Rough cycles for one thread: arithmetic, packing B, streaming A, and adding up partial results.
    constexpr double kStreamCost = 0.3, kPartialCost = 1.5;
    double best = std::numeric_limits<double>::infinity();
    for (int64_t k = 1; parts > 1 && k <= parts; ++k) {
      for (int64_t n = 1; k * n <= parts; ++n) {
        if (parts % (k * n) != 0 || (k > 1 && (p.batch > 1 || p.has_fixed_depths || p.depth < k * p.depth_unit)))
          continue;
        const int64_t m = parts / (k * n);
        const double height = largest(p.rows, kStrip, m);
        const double width = round_up(largest(p.columns, kWidthOf<T>, n), kWidthOf<T>);
        const double depth = largest(p.depth, p.depth_unit, k) + 1;
        const double passes = std::ceil(width * kLeastDepth<T> / budget);
        const double cost =
            depth * (height * width / (2 * kWidthOf<T>)+width * p.packing_cost + height * passes * kStreamCost) +
            (k > 1 ? height * width * kPartialCost : 0);
        if (cost < best) {
          best = cost;
          rows = m;
          columns = n;
          depths = k;
        }
      }
    }
    const int64_t width = round_up(largest(p.columns, kWidthOf<T>, columns), kPanelOf<T>);
    const int64_t depth = std::max(largest(p.depth, p.depth_unit, depths), p.depth_unit);
    const int64_t widest = std::max(kPanelOf<T>, budget / std::min(depth, kLeastDepth<T>) / kPanelOf<T> * kPanelOf<T>);
    block_columns = largest(width, kPanelOf<T>, ceil_div(width, widest));
    const int64_t room = p.has_fixed_depths ? kLeastDepth<T> : std::min(kMostDepth<T>, budget / block_columns);
    const int64_t deepest = std::max(p.depth_unit, room / p.depth_unit * p.depth_unit);
    block_depth = largest(depth, p.depth_unit, ceil_div(depth, deepest));
    if (p.packed_b) fit_to_panels(p, budget);
  }

  // The depths stay, and so do the bits. Threads take whole blocks, which leave room in the cache for the next one.
  template <class T>
  void fit_to_panels(const ProductOf<T>& p, int64_t budget) {
    const int64_t room = p.rows <= kShortRows ? budget / 8 : budget / 2;
    const int64_t widest = std::clamp(room / block_depth / kPanelOf<T> * kPanelOf<T>, kPanelOf<T>, block_columns);
    const int64_t panels = ceil_div(p.columns, kPanelOf<T>);
    block_columns = ceil_div(panels, round_up(ceil_div(p.columns, widest), columns)) * kPanelOf<T>;
    columns = 1;
  }
};

// Some rows of one product, and one thread's memory for them.
template <class T>
struct Share {
  const ProductOf<T>& product;
  int part;
  int64_t item;
  Range rows;
  T* partial;  // if set, the result goes here, as a contiguous matrix without the bias
  T* packed;
  T* scratch;
  RunOf<T>* runs;

  void pack_block(Range depths, Range columns) const {
    if (product.packed_b) return;
    const PanelsOf<T> panels{packed, depths.size()};
    panels.clear_tail(columns.size());
    if (depths.size() > 0) product.pack(item, depths, columns, scratch, panels);
  }

  void multiply_block(Range depths, Range columns, bool accumulate, bool finishes) const {
    const T* bias = partial ? nullptr : product.bias(item);
    const int64_t panel_count = ceil_div(columns.size(), kPanelOf<T>);
    const T* panels = packed;
    int64_t panel_size = depths.size() * kPanelOf<T>, to_next_block = 0, shares = 0;
    if (product.packed_b) {
      const int64_t down = depths.begin / product.depth_unit * kPanelOf<T>;
      panels = product.packed_b + item * product.packed_batch_stride + columns.begin * product.depth + down;
      to_next_block = depths.end < product.depth ? panel_size / product.depth_unit
                                                 : panel_count * product.depth * kPanelOf<T> - down;
      panel_size = product.depth * kPanelOf<T>;
      shares = std::bit_floor<uint64_t>(std::min(rows.size() / kStrip, kPanelOf<T> / 2));
    }

    const int64_t strips_ahead = ceil_div(kBytesOfCAhead, kStrip * columns.size() * sizeof(T));
    for (int64_t start = rows.begin; start < rows.end; start += kStrip * kStripGroup) {
      const Range group{start, std::min(rows.end, start + kStrip * kStripGroup)};
      for (int index = 0; index * kStrip < group.size(); ++index) {
        const int64_t row = start + index * kStrip;
        const int height = static_cast<int>(std::min<int64_t>(kStrip, group.end - row));
        StripOf<T> strip{runs, 0, 1};
        if (depths.size() > 0) product.describe(item, group, index, depths, scratch, strip);
        // So few tiles cannot hide long runs. Once started on one, the processor follows it by itself.
        if (panel_count <= 2 && strip.ahead.length > kShallow) strip.ahead.length = 4 * kLineOf<T>;
        T* c[kStrip];
        if (!partial) product.locate_output(item, row, height, c);
        for (int r = 0; partial && r < height; ++r) c[r] = partial + (row + r) * product.columns;

        const int64_t c_ahead = depths.size() <= kShallow && height > 1 ? strips_ahead * kStrip * (c[1] - c[0]) : 0;
        for (int64_t p = 0; p < panel_count; ++p) {
          const int64_t width = std::min(kPanelOf<T>, columns.size() - p * kPanelOf<T>);
          for (int r = 0; c_ahead && r < height; ++r) {
            for (int64_t i = 0; i < width; i += kLineOf<T>)
              prefetch_far(c[r] + c_ahead + columns.begin + p * kPanelOf<T> + i);
          }
          for (int64_t r = p; r < strip.ahead.runs; r += panel_count) {
            for (int64_t i = 0; i < strip.ahead.length; i += kLineOf<T>)
              prefetch_far(strip.ahead.data + r * strip.ahead.stride + i);
          }
          const int64_t column = columns.begin + p * kPanelOf<T>;
          if (finishes) product.prefetch_for_finish(item, {row, row + height}, {column, column + width});
          const TileJob<T> job{.strip = strip,
                               .panel = panels + p * panel_size,
                               .c = c,
                               .column = column,
                               .width = width,
                               .bias = bias,
                               .accumulate = accumulate,
                               .ahead = to_next_block,
                               .share = (row - rows.begin) / kStrip,
                               .shares = shares};
          run_tile(job, height, product.tiles);
        }
      }
      if (finishes) product.finish(part, item, group, columns);
    }
  }
};

template <class T>
void add_partials(const ProductOf<T>& product, const T* partials, int64_t count, int threads) {
  const int64_t size = product.rows * product.columns;
  parallel(product.rows, threads_for(size * count, threads), [&](int64_t begin, int64_t end, int part) {
    for (int64_t row = begin; row < end; ++row) {
      T* c;
      product.locate_output(0, row, 1, &c);
      for (int64_t k = 0; k < count; ++k) {
        const T* partial = partials + k * size + row * product.columns;
#pragma omp simd
        for (int64_t i = 0; i < product.columns; ++i) c[i] += partial[i];
      }
      product.finish(part, 0, {row, row + 1}, {0, product.columns});
    }
  });
}

// Each thread's room for a block of B, and for describing the strips that pass over it.
template <class T>
class BlockMemory {
 public:
  BlockMemory(const ProductOf<T>& product, int64_t depth, int64_t columns, int threads)
      : product_(product),
        packed_size_(product.packed_b ? 0 : depth * columns),
        scratch_size_(std::max((depth + 2) * kStripGroup * 8, product.staged_rows * (columns + kWidthOf<T>))),
        workspace_((packed_size_ + scratch_size_) * sizeof(T) + product.depth_unit * sizeof(RunOf<T>), threads) {}

  Share<T> share(int part, int64_t item, Range rows, T* partial) const {
    T* const packed = reinterpret_cast<T*>(workspace_[part]);
    T* const scratch = packed + packed_size_;
    return {product_, part, item, rows, partial, packed, scratch, reinterpret_cast<RunOf<T>*>(scratch + scratch_size_)};
  }

 private:
  const ProductOf<T>& product_;
  const int64_t packed_size_, scratch_size_;
  const Workspace workspace_;
};

template <class T>
bool is_one_block(const ProductOf<T>& product) {
  return product.depth <= kLeastDepth<T> &&
         std::max<int64_t>(product.depth, 1) * round_up(product.columns, kPanelOf<T>) * int64_t{sizeof(T)} <=
             cache_budget_bytes();
}

// Products whose B is one block, each on one thread. Cutting up a small one would take longer than its arithmetic.
template <class T>
void multiply_whole(const ProductOf<T>& product, int64_t jobs, int threads) {
  const Range depths{0, product.depth}, columns{0, product.columns};
  const BlockMemory<T> memory(product, product.depth, round_up(product.columns, kPanelOf<T>), threads);
  share_range(product.batch, jobs, threads, [&](int64_t begin, int64_t end, int part) {
    for (int64_t item = begin; item < end; ++item) {
      const Share<T> mine = memory.share(part, item, {0, product.rows}, nullptr);
      mine.pack_block(depths, columns);
      mine.multiply_block(depths, columns, product.accumulates, true);
    }
  });
}

}  // namespace

void multiply_packed(const Matrix& a, Panels b, Shape3 shape, float* c, int64_t c_stride, bool accumulate) {
  for (int64_t row = 0; row < shape.rows; row += kStrip) {
    Run run{{}, 0, shape.depth};
    float* to[kStrip];
    for (int r = 0; r < kStrip; ++r) {
      run.rows[r] = a.data + (row + r) * a.row_stride;
      to[r] = c + (row + r) * c_stride;
    }
    const Strip strip{&run, 1, a.column_stride};
    for (int64_t column = 0; column < shape.columns; column += kPanel)
      run_tile<float>(
          {strip, b.at(0, column), to, column, std::min(kPanel, shape.columns - column), nullptr, accumulate},
          std::min<int64_t>(kStrip, shape.rows - row));
  }
}

template <class T>
void multiply(const ProductOf<T>& product, int threads) {
  // A partial vector takes as long as a whole one, and a vector holds half as many doubles as floats.
  const int64_t work =
      product.batch * product.rows * ceil_div(product.columns, kWidthOf<T>) * kWidth * (product.depth + 1);
  threads = threads_for(work, threads, kProductGrain);
  if ((threads == 1 || product.batch >= kJobsPerThread * threads) && is_one_block(product))
    return multiply_whole(product, threads == 1 ? 1 : work / kProductGrain, threads);
  // Many products are dealt out whole; a few are each cut so that the pieces go round evenly.
  const Partition cut(product, product.batch >= 4 * threads ? 1 : threads / std::gcd<int64_t>(product.batch, threads));
  const int64_t parts = cut.rows * cut.columns * cut.depths;
  const BlockMemory<T> memory(product, cut.block_depth, cut.block_columns, threads);
  const int64_t size = product.rows * product.columns;
  const Scratch partials((cut.depths - 1) * size * sizeof(T));
  T* const partial_results = reinterpret_cast<T*>(partials.data());

  // A job is a block of columns by a chunk of rows, so that a thread which is ahead can take some over.
  const int64_t blocks = ceil_div(share(product.columns, kWidthOf<T>, cut.columns, 0).size(), cut.block_columns);
  const bool stays_packed = product.packed_b || cut.block_depth * cut.depths >= product.depth;
  const int64_t least_rows = stays_packed ? kStrip * kStripGroup : kRowsPerPacking * product.packing_cost;
  const int64_t jobs_per_thread = product.packed_b && product.rows <= kShortRows ? 3 : kJobsPerThread;
  const int64_t wanted = threads > 1 ? ceil_div(jobs_per_thread * threads, product.batch * parts * blocks) : 1;
  const int64_t chunks = std::clamp<int64_t>(product.rows / cut.rows / least_rows, 1, wanted);
  SmallVector<int64_t, kUsualThreads> held(threads, -1);  // the block of B that each thread has packed

  share_jobs(product.batch * parts * blocks * chunks, threads, [&](int64_t job, int part) {
    const int64_t block = job / chunks;
    const int64_t piece = block / blocks;
    const int64_t slice = piece % parts / (cut.rows * cut.columns);
    const Range rows = share(product.rows, kStrip, cut.rows * chunks, piece % cut.rows * chunks + job % chunks);
    const Range all_columns = share(product.columns, kWidthOf<T>, cut.columns, piece / cut.rows % cut.columns);
    const int64_t first_column = all_columns.begin + block % blocks * cut.block_columns;
    const Range columns{first_column, std::min(all_columns.end, first_column + cut.block_columns)};
    const Range depths = share(product.depth, product.depth_unit, cut.depths, slice);
    if (rows.size() <= 0 || columns.size() <= 0) return;
    const Share<T> mine =
        memory.share(part, piece / parts, rows, slice > 0 ? partial_results + (slice - 1) * size : nullptr);
    int64_t k = depths.begin;
    do {
      const Range some{k, std::min(depths.end, k + cut.block_depth)};
      if (std::exchange(held[part], block) != block || some.size() < depths.size()) mine.pack_block(some, columns);
      mine.multiply_block(some, columns, k > depths.begin || (product.accumulates && slice == 0),
                          cut.depths == 1 && some.end == depths.end);
    } while ((k += cut.block_depth) < depths.end);
  });
  if (partials) add_partials(product, partial_results, cut.depths - 1, threads);
}

template void multiply(const ProductOf<float>&, int);
template void multiply(const ProductOf<double>&, int);

}  // namespace singa::cpu::SINGA_ISA
