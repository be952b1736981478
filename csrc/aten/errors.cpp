#include "aten/errors.h"

#include "aten/torch_headers.h"

namespace singa::aten {

#define SINGA_ERROR_KINDS(ROW) ROW(Index) ROW(Value) ROW(Type) ROW(NotImplemented) ROW(OutOfMemory)

void raise(const Error& error) {
#define SINGA_THROW(name) \
  if (error.kind == Error::Kind::name) C10_THROW_ERROR(name##Error, error.what());
  SINGA_ERROR_KINDS(SINGA_THROW)
#undef SINGA_THROW
  C10_THROW_ERROR(Error, error.what());
}

void rethrow_as_error() {
  try {
    throw;
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
#define SINGA_THROW(name) \
  if (dynamic_cast<const c10::name##Error*>(&error)) throw Error(Error::Kind::name, message);
    SINGA_ERROR_KINDS(SINGA_THROW)
#undef SINGA_THROW
    // The CPU's allocator has no exception type of its own.
    const bool no_memory = message.find("DefaultCPUAllocator") != std::string::npos;
    throw Error(no_memory ? Error::Kind::OutOfMemory : Error::Kind::Runtime, message);
  }
}

}  // namespace singa::aten
