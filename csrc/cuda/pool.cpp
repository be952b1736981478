#include "cuda/pool.h"

#include <unordered_map>

#include "cuda/context.h"
#include "cuda/driver.h"
#include "cuda/stream.h"
#include "graph/runtime/free_ranges.h"
#include "graph/support/dims.h"
#include "graph/support/fork.h"
#include "graph/support/never_destroyed.h"

namespace singa::cuda::pool {
namespace {

constexpr int64_t kUnit = 256;
// A multiple of the driver's 2 MiB. Smaller pages would take more calls to map, and larger ones would waste more.
constexpr int64_t kPage = 32 << 20;
// Addresses for each byte of the GPU, so that there is room beyond the holes whose pages have been given back.
constexpr int64_t kAddressesPerByte = 2;

struct Page {
  int users = 0;  // the ranges that have been handed out and touch it
  bool is_mapped = false;
};

struct State {
  char* base = nullptr;
  std::vector<Page> pages;
  FreeRanges free;
  std::unordered_map<char*, int64_t> given;
  int64_t reserved = 0;

  std::span<Page> pages_of(const char* data, int64_t bytes) {
    const int64_t first = (data - base) / kPage;
    return std::span(pages).subspan(first, ceil_div(data - base + bytes, kPage) - first);
  }
  CUdeviceptr address_of(const Page& page) const { return device_pointer(base + (&page - pages.data()) * kPage); }
};

State& state = never_destroyed<State>();
// It is never held while waiting. Pages are mapped and unmapped under the context's lock too, which is taken first.
std::mutex& mutex = fork_safe_mutex<State>();

void reserve_addresses() {
  if (state.base) return;
  std::vector<Page> pages(ceil_div(kAddressesPerByte * chosen_gpu().bytes, kPage));
  CUdeviceptr base;
  SINGA_CU(cuMemAddressReserve, &base, pages.size() * kPage, 0, 0, 0);
  const std::lock_guard lock(mutex);
  state.base = reinterpret_cast<char*>(base);
  state.pages = std::move(pages);
  state.free.give(state.base, state.pages.size() * kPage);
}

// False if the GPU has no room.
bool map_page(Page& page) {
  if (page.is_mapped) return true;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = chosen_index();
  CUmemGenericAllocationHandle handle;
  const CUresult created = driver.cuMemCreate(&handle, kPage, &properties, 0);
  if (created == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check(created, "cuMemCreate");
  const CUresult mapped = driver.cuMemMap(state.address_of(page), kPage, 0, handle, 0);
  SINGA_CU(cuMemRelease, handle);  // the mapping keeps the memory
  check(mapped, "cuMemMap");
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (const CUresult opened = driver.cuMemSetAccess(state.address_of(page), kPage, &access, 1)) {
    driver.cuMemUnmap(state.address_of(page), kPage);
    if (opened == CUDA_ERROR_OUT_OF_MEMORY) return false;
    check(opened, "cuMemSetAccess");
  }
  const std::lock_guard lock(mutex);
  page.is_mapped = true;
  state.reserved += kPage;
  return true;
}

bool map_pages(std::span<Page> pages) {
  bool has_room = true;
  with_context([&] { has_room = std::ranges::all_of(pages, map_page); });
  return has_room;
}

}  // namespace

char* allocate(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kUnit);
  std::unique_lock lock(mutex);
  if (!state.base) {
    lock.unlock();
    with_context(reserve_addresses);
    lock.lock();
  }
  char* const data = state.free.take(bytes);
  if (!data) return nullptr;
  state.given[data] = bytes;
  const std::span<Page> pages = state.pages_of(data, bytes);
  for (Page& page : pages) ++page.users;
  if (std::ranges::all_of(pages, &Page::is_mapped)) return data;
  lock.unlock();

  std::unique_ptr<char, void (*)(char*)> owned(data, release);
  if (map_pages(pages)) return owned.release();
  trim();
  if (map_pages(pages)) return owned.release();
  owned.reset();
  trim();  // or the pool would keep all that the GPU has
  return nullptr;
}

void release(char* data) {
  const std::lock_guard lock(mutex);
  const int64_t bytes = state.given.extract(data).mapped();
  for (Page& page : state.pages_of(data, bytes)) --page.users;
  state.free.give(data, bytes);
}

void trim() {
  const auto is_spare = [](const Page& page) { return page.is_mapped && page.users == 0; };
  if (const std::lock_guard lock(mutex); std::ranges::none_of(state.pages, is_spare)) return;
  // The pages are chosen first, so that the wait covers their last uses. Whoever takes one meanwhile maps it again.
  with_context([&] {
    std::vector<CUdeviceptr> spare;
    spare.reserve(state.pages.size());
    std::unique_lock lock(mutex);
    for (Page& page : state.pages) {
      if (!is_spare(page)) continue;
      page.is_mapped = false;
      state.reserved -= kPage;
      spare.push_back(state.address_of(page));
    }
    lock.unlock();
    wait();
    for (CUdeviceptr address : spare) SINGA_CU(cuMemUnmap, address, kPage);
  });
}

int64_t reserved() {
  const std::lock_guard lock(mutex);
  return state.reserved;
}

}  // namespace singa::cuda::pool
