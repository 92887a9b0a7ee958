// What every entry point does around its own work: count, inject failures, lock and report.
#pragma once

#include <cuda_runtime_api.h>

#include <type_traits>

#include "model/contexts.hpp"

namespace simcuda {

enum Traits : unsigned {
  unlocked = 1,      // a hot call that reads only this thread's state and atomics
  not_sticky = 2,    // still works after a sticky error
  before_init = 4,   // works without cuInit, and does not perform it
  with_context = 8,  // needs a current context, which the runtime opens and the driver demands
};

inline int function_id(const char* name) {
  std::lock_guard guard{machine->lock};
  if (machine->function_count == max_functions) abort();
  machine->functions[machine->function_count] = without_version(name);
  return machine->function_count++;
}

inline std::optional<CUresult> ordered_failure(int function) {
  std::lock_guard guard{machine->lock};
  return machine->faults.on_call(machine->functions[function]);
}

template <unsigned traits, bool runtime, class Body>
CUresult attempt(int function, Body& body) {
  if (!(traits & before_init) && !machine->ready) [[unlikely]] {
    if (CUresult status = runtime ? initialize() : status_without_init()) return status;
  }
  if (machine->faults.armed()) [[unlikely]] {
    if (auto status = ordered_failure(function)) return *status;
  }
  if (!(traits & (not_sticky | before_init)) && machine->faults.sticky) [[unlikely]] {
    return machine->faults.sticky;
  }
  try {
    std::unique_lock guard{machine->lock, std::defer_lock};
    if (!(traits & unlocked)) guard.lock();
    OutsideTimeIfGloo outside{guard.owns_lock()};
    require(!this_thread().in_callback, CUDA_ERROR_NOT_PERMITTED,
            "CUDA is called from a host function or a user object's destructor");
    if (traits & with_context) {
      if (runtime) {
        runtime_context();
      } else {
        current_context();
      }
    }
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return CUDA_SUCCESS;
    } else {
      return body();
    }
  } catch (const Failure& failure) {
    std::lock_guard guard{machine->lock};
    const char* name = machine->functions[function].c_str();
    if (failure.broken_rule) machine->violations.report(name, failure.broken_rule);
    return failure.status;
  }
}

template <unsigned traits, bool runtime, class Body>
CUresult call(const char* name, Body& body) {
  static const int function = function_id(name);
  Thread& thread = this_thread();
  auto& count = thread.calls[function];
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  CUresult status = attempt<traits, runtime>(function, body);
  if (!thread.callbacks.empty()) [[unlikely]] {
    thread.in_callback = true;
    for (auto& callback : std::exchange(thread.callbacks, {})) callback();
    thread.in_callback = false;
  }
  if (runtime && status && status != CUDA_ERROR_NOT_READY) thread.last_error = status;
  return status;
}

template <unsigned traits = 0, class Body>
CUresult driver_call(const char* name, Body body) {
  return call<traits, false>(name, body);
}

template <unsigned traits = 0, class Body>
cudaError_t runtime_call(const char* name, Body body) {
  return cudaError_t(call<traits, true>(name, body));
}

// For the functions of simcuda.h that can break a rule as a kernel launch would.
template <class Body>
long checked(const char* name, Body body) {
  std::lock_guard guard{machine->lock};
  OutsideTimeIfGloo outside{true};
  try {
    if (CUresult status = initialize()) refuse(status);
    return body();
  } catch (const Failure& failure) {
    if (failure.broken_rule) machine->violations.report(name, failure.broken_rule);
    return -1;
  }
}

}  // namespace simcuda
