#pragma once

#include <utility>

namespace singa {

template <class Signature>
class FunctionRef;

// Refers to a callable that outlives it. Unlike std::function, it never allocates.
template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* held, Arguments... arguments) -> Result {
          return (*static_cast<const Callable*>(held))(std::forward<Arguments>(arguments)...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(callable_, std::forward<Arguments>(arguments)...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Arguments...);
};

}  // namespace singa
