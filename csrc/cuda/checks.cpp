#include "cuda/checks.h"

#include "cuda/context.h"
#include "cuda/driver.h"
#include "cuda/stream.h"

namespace singa::cuda {
namespace {

CheckStatus* check_status = nullptr;
int64_t* any_check_failed = nullptr;
std::array<CheckError, kMostOpenChecks> check_errors;

void clear_check_status(CheckStatus* status) {
  const CheckStatus blank{};
  upload(reinterpret_cast<char*>(status), &blank, sizeof blank);
  *any_check_failed = 0;
}

void allocate_check_status() {
  with_context([] {
    void* host;
    CUdeviceptr device;
    // With unified addressing, which every 64-bit process has, kernels reach this at the same address.
    SINGA_CU(cuMemHostAlloc, &host, sizeof(int64_t), CU_MEMHOSTALLOC_DEVICEMAP);
    any_check_failed = static_cast<int64_t*>(host);
    SINGA_CU(cuMemAlloc, &device, sizeof(CheckStatus));
    clear_check_status(reinterpret_cast<CheckStatus*>(device));
    check_status = reinterpret_cast<CheckStatus*>(device);
  });
}

Error error_of(const CheckError& error, int64_t index) {
  if (error.message) return Error(error.kind, error.message);
  return Error(error.kind, "index " + std::to_string(index) + " is out of bounds for a dimension of size " +
                               std::to_string(error.extent));
}

}  // namespace

void launch_check(const Arguments& arguments, CheckError error, const std::function<void(Check)>& launch_with) {
  if (!check_status) allocate_check_status();
  check_errors.at(arguments.check) = error;
  launch_with({check_status, any_check_failed, arguments.check});
  mark();
}

Guard guard_of(const Arguments& arguments) {
  return {arguments.guard ? &check_status->failed : nullptr, arguments.guard};
}

FailedChecks finish_checks() {
  FailedChecks failed;
  wait_for_mark();
  if (!check_status || !*any_check_failed) return failed;
  CheckStatus found;
  download(&found, reinterpret_cast<char*>(check_status), sizeof found);
  clear_check_status(check_status);
  for (int number = 0; number < kMostOpenChecks; ++number) {
    if (found.failed >> number & 1)
      failed.emplace_back(number, error_of(check_errors[number], found.wrong_index[number]));
  }
  return failed;
}

}  // namespace singa::cuda
