#include "cuda/emulator/log.h"

#include <ctime>
#include <utility>
#include <vector>

#include "graph/support/never_destroyed.h"

using singa::cuda::emulator::Call;

bool singa_logs_only = false;

namespace {

std::vector<Call>& calls = singa::never_destroyed<std::vector<Call>>();
std::vector<Call>& taken = singa::never_destroyed<std::vector<Call>>();

}  // namespace

bool singa::cuda::emulator::logged(Call::Kind kind, const void* stream, int64_t amount) {
  if (!singa_logs_only) return false;
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  calls.push_back({kind, now.tv_sec * 1'000'000'000 + now.tv_nsec, reinterpret_cast<int64_t>(stream), amount});
  return true;
}

const Call* singa_take_calls(int64_t* count) {
  taken = std::exchange(calls, {});
  *count = taken.size();
  return taken.data();
}
