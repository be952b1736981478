#include "aten/storage.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <bit>

#include "aten/device_indices.h"
#include "aten/profiler.h"
#include "graph/runtime/buffer.h"
#include "graph/runtime/engine.h"
#include "graph/runtime/recycling.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"
#include "graph/support/spin_lock.h"

namespace singa::aten {
namespace {

// An address is this tag, a size class, and an offset into that class's row of equal slots. With
// bits 62 and 55 set it is not canonical on x86-64, and belongs to the kernel on AArch64.
constexpr uint64_t kTag = uint64_t{1} << 62 | uint64_t{1} << 55;
constexpr int kClassShift = 56, kClasses = 64, kSmallestClass = 12;
constexpr uint64_t kOffsetMask = (uint64_t{1} << 55) - 1;

// Slots never move, so finding a block takes no lock.
class AddressTable {
 public:
  void* add(BlockRef block) {
    const int size_class = std::max<int>(kSmallestClass, std::bit_width(static_cast<uint64_t>(block->bytes)));
    Row& row = rows_[size_class];
    std::lock_guard lock(mutex_);
    if (row.unused.empty()) grow(row, size_class);
    const uint64_t slot = row.unused.back();
    row.unused.pop_back();
    row[slot] = std::move(block);
    return reinterpret_cast<void*>(kTag | uint64_t(size_class) << kClassShift | slot << size_class);
  }

  Location find(const void* pointer) {
    const auto [row, slot, offset] = decode(pointer);
    return row ? Location{(*row)[slot], offset} : Location{};
  }

  BlockRef remove(const void* pointer) {
    const auto [row, slot, offset] = decode(pointer);
    std::lock_guard lock(mutex_);
    row->unused.push_back(slot);
    return std::move((*row)[slot]);
  }

 private:
  struct Row {
    // Chunk c holds 2^c slots.
    BlockRef& operator[](uint64_t slot) {
      const int chunk = std::bit_width(slot + 1) - 1;
      return chunks[chunk][slot + 1 - (uint64_t{1} << chunk)];
    }

    std::array<std::unique_ptr<BlockRef[]>, kClassShift - kSmallestClass> chunks;
    std::atomic<uint64_t> size{0};
    std::vector<uint64_t> unused;
  };

  struct Place {
    Row* row;  // null if the address is not one of ours
    uint64_t slot;
    int64_t offset;
  };

  Place decode(const void* pointer) {
    const auto address = reinterpret_cast<uint64_t>(pointer);
    const int size_class = address >> kClassShift & (kClasses - 1);
    const uint64_t slot = (address & kOffsetMask) >> size_class;
    if ((address & kTag) != kTag || slot >= rows_[size_class].size.load(std::memory_order_acquire)) return {};
    return {&rows_[size_class], slot, static_cast<int64_t>((address & kOffsetMask) - (slot << size_class))};
  }

  static void grow(Row& row, int size_class) {
    const uint64_t slot = row.size;
    TORCH_CHECK_WITH(OutOfMemoryError, (slot + 1) << size_class <= kOffsetMask, "singa out of address space");
    if (std::has_single_bit(slot + 1)) {
      // The free list is given room for every slot now, because a deleter must not allocate.
      row.unused.reserve(2 * slot + 1);
      row.chunks[std::countr_zero(slot + 1)] = std::make_unique<BlockRef[]>(slot + 1);
    }
    row.unused.push_back(slot);
    row.size = slot + 1;
  }

  SpinLock& mutex_ = fork_safe_mutex<AddressTable, SpinLock>();
  std::array<Row, kClasses> rows_;
};

AddressTable& table = never_destroyed<AddressTable>();

std::atomic<bool> has_allocated{false};

void release_address(void* address) {
  if (!address) return;
  BlockRef block = table.remove(address);
  report_memory(address, -block->bytes);
  buffer::release(std::move(block));
}

void record_byte_copy(const Location& to, const Location& from, int64_t bytes) {
  // Copying as float32 is fastest, and preserves every bit.
  const DType dtype = (bytes | to.offset | from.offset) % sizeof(float) == 0 ? DType::F32 : DType::U8;
  const auto view = [&](const Location& at) {
    return View{dtype, {bytes / item_size(dtype)}, {1}, at.offset / item_size(dtype)};
  };
  Node node;
  node.name = "aten::resize_";
  node.operation = copy_operation(dtype);
  node.inputs = {{from.block, view(from)}};
  node.outputs = {{to.block, view(to)}};
  buffer::record(std::move(node));
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    // Backward only records, so a thread of its own would buy nothing and cost a hand-over, and
    // a second OpenMP team if it flushes. Staying on the caller's also works when autograd's
    // device threads were counted before singa was imported.
    thread_local bool is_first = true;
    if (std::exchange(is_first, false)) {
      c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
      has_allocated = true;
    }
    try {
      check_can_allocate(bytes);
    } catch (const Error& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
    void* address = bytes == 0 ? nullptr : table.add(make_block(bytes));
    if (address) report_memory(address, bytes);
    return {address, address, release_address, the_device};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release_address; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (bytes > 0) record_byte_copy(locate(to), locate(from), bytes);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { buffer::empty_caches(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex index) override { check_device_index(index); }

  void resetPeakStats(c10::DeviceIndex index) override {
    check_device_index(index);
    reset_peak_memory_stats();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    check_device_index(index);
    const MemoryStats now = memory_stats();
    c10::CachingDeviceAllocator::DeviceStats stats;
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocated_bytes[all].current = now.allocated;
    stats.allocated_bytes[all].peak = now.peak_allocated;
    stats.reserved_bytes[all].current = now.reserved;
    stats.reserved_bytes[all].peak = now.peak_reserved;
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    check_device_index(index);
    return {std::max<int64_t>(0, std::min(memory_limit(), memory_budget()) - memory_stats().allocated),
            engine().capacity()};
  }
};

}  // namespace

c10::Allocator* allocator() {
  static Allocator& instance = never_destroyed<Allocator>();
  return &instance;
}

int device_count() { return std::max(cpu_device_count, engine().device_count()); }

void check_device_index(c10::DeviceIndex index) {
  if (index < 0 || index == the_device.index()) return;
  if (index < cpu_device_count ? has_allocated.load() : accepts_any_index) return;  // another name for the CPU
  TORCH_CHECK(index < device_count(), "singa error: invalid device ordinal ", int{index}, "; the ",
              device_count() == 1 ? "only" : "last", " device is singa:", device_count() - 1);
  TORCH_CHECK(!has_allocated, "singa:", int{index}, " cannot be used, because this process has made tensors on ",
              the_device, ". Use one process for each GPU, and call torch.singa.set_device first.");
  the_device.set_index(index);
  const double share = static_cast<double>(memory_limit()) / engine().capacity();
  engine().choose_device(index);
  set_memory_limit(share * engine().capacity());
}

Location locate(const void* address) {
  if (!address) return {};
  Location location = table.find(address);
  TORCH_CHECK(location.block,
              "this singa tensor points to memory that the singa device did not allocate, or has freed");
  return location;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr larger = allocator()->allocate(bytes);
  allocator()->copy_data(larger.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

}  // namespace singa::aten
