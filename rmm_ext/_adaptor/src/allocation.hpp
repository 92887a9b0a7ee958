// Allocating and freeing. While nobody is watching, each is a call to its hook and nothing else.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "limits.hpp"
#include "registration.hpp"
#include "routes.hpp"

namespace rmm_ext::adaptor {

// Off for torch.cuda.caching_allocator_enable(False), which is how memory checkers get to see
// each tensor as an allocation of its own.
inline std::atomic<bool> caching_enabled{true};

inline void enable_caching(bool enabled) {
  if (!enabled) detours |= kUncached;  // for good: such tensors outlive the setting
  caching_enabled = enabled;
}

inline bool is_watched() {
  return detours.load(std::memory_order_relaxed) | c10::impl::GPUTrace::haveState |
         c10::memoryProfilingEnabled();
}

inline void report_to_profiler(const rmm_ext_block& block, int sign) {
  if (!c10::memoryProfilingEnabled()) return;
  const rmm_ext_statistics statistics = rmm_ext_get_statistics(block.device);
  c10::reportMemoryUsageToProfiler(block.ptr, sign * static_cast<int64_t>(block.bytes),
                                   statistics.allocated_bytes[RMM_EXT_ALL].current,
                                   statistics.reserved_bytes[RMM_EXT_ALL].current,
                                   c10::Device(c10::kCUDA, static_cast<DeviceIndex>(block.device)));
}

inline void report_allocation(void* ptr) {
  if (rmm_ext_block block; rmm_ext_find_block(ptr, &block)) {
    history().allocated(block);
    report_to_profiler(block, +1);
  }
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace())
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address_of(ptr));
}

// Asks torch's other parts to let memory go, such as tensors that were sent to another process.
inline void run_free_memory_callbacks() {
  auto& registry = *c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string& name : registry.Keys()) registry.Create(name)->Execute();
}

inline void* allocate_or_fail(size_t bytes, int device, cudaStream_t stream) {
  try {
    return with_torch_errors([&] { return hooks.allocate(bytes, device, stream); });
  } catch (const std::bad_alloc& error) {
    forget_cuda_error();
    limits().fail(device, bytes, stream, error.what());
  }
}

[[gnu::noinline]] inline void* allocate_watched(size_t bytes, int device, cudaStream_t stream) {
  if (bytes == 0) return nullptr;
  const History::Cause cause(history().gather(History::Level::STATE));
  void* ptr = nullptr;
  if (caching_enabled) {
    ptr = allocate_or_fail(bytes, device, stream);
  } else {
    C10_CUDA_CHECK(cudaMalloc(&ptr, bytes));
  }
  report_allocation(ptr);
  return ptr;
}

[[gnu::noinline]] inline void free_watched(void* ptr) {
  if (ptr == nullptr) return;
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace())
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(ptr));
  rmm_ext_block block;
  if (!rmm_ext_find_block(ptr, &block)) {
    if (detours & kUncached) {
      C10_CUDA_CHECK(cudaFree(ptr));
    } else {
      hooks.deallocate(ptr, 0, RMM_EXT_ANY_DEVICE, nullptr);  // the core knows what to say
    }
    return;
  }
  const History::Cause cause(history().gather(History::Level::ALL));
  history().free_requested(block);
  hooks.deallocate(ptr, block.requested_bytes, block.device, block.stream);
  report_to_profiler(block, -1);
}

[[gnu::noinline]] inline void care_for_thread() {
  declare_segments_expandable();
  // cudaMalloc gives its thread a current context, and code that goes on to call the driver, such
  // as cuBLAS or a kernel loader, counts on that. Any runtime call that needs one does the same.
  is_capturing(cudaStreamPerThread);
  thread_needs_care = routes().settle_failed_captures();
}

inline void* allocate_block(size_t bytes, int device, cudaStream_t stream) {
  if (thread_needs_care && bytes != 0) [[unlikely]]
    care_for_thread();
  if (is_watched()) [[unlikely]]
    return allocate_watched(bytes, device, stream);
  return allocate_or_fail(bytes, device, stream);
}

[[gnu::flatten]] inline void free_block(void* ptr) {
  if (is_watched()) [[unlikely]]
    return free_watched(ptr);
  hooks.deallocate(ptr, 0, RMM_EXT_ANY_DEVICE, nullptr);
}

inline c10::DataPtr owning(void* ptr, DeviceIndex device) {
  return {ptr, ptr, &free_block, c10::Device(c10::kCUDA, device)};
}

}  // namespace rmm_ext::adaptor
