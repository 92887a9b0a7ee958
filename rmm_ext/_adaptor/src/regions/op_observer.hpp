// Sees the inputs of each of torch's operators, on every thread, as the profiler does. While it is
// off, torch knows nothing of it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <utility>

namespace rmm_ext::adaptor {

// What `start` returns is destroyed when the operator ends. torch logs and drops what it throws.
template <at::RecordFunctionCallback::StartCallback start>
void observe_operators(bool on) noexcept {
  static at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  if (on && !handle)
    handle = at::addGlobalCallback(
        at::RecordFunctionCallback(start).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  if (!on && handle) at::removeCallback(std::exchange(handle, at::INVALID_CALLBACK_HANDLE));
}

}  // namespace rmm_ext::adaptor
