// How much memory PyTorch may have, and what happens when it asks for more.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "history.hpp"

namespace rmm_ext::adaptor {

struct DeviceMemory {
  explicit DeviceMemory(int device) {
    c10::cuda::CUDAGuard guard(static_cast<DeviceIndex>(device));
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    rmm_ext_get_usage(device, &usage);
  }

  size_t live() const { return usage.torch_bytes + usage.other_bytes; }

  // Idle pages can be moved under any request, so they count as one block with the free memory.
  size_t largest_request() const {
    const size_t reachable = std::min(usage.cap_bytes, usage.held_bytes + free);
    return reachable - std::min(reachable, live());
  }

  size_t free = 0, total = 0;
  rmm_ext_usage usage{};
};

class Limits {
 public:
  void set_fraction(int device, double fraction) {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction:", fraction,
                ". Please set within [0, 1].");
    cudaDeviceProp properties;  // unlike cudaMemGetInfo, this opens no context
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    const auto total = static_cast<double>(properties.totalGlobalMem);
    const auto bytes = static_cast<size_t>(fraction * total);
    rmm_ext_set_limit(device, fraction < 1 ? bytes : SIZE_MAX);  // unlocked: it may call Python
    std::lock_guard lock(mutex_);
    devices_[device].fraction = static_cast<double>(bytes) / total;
  }

  double fraction(int device) {
    std::lock_guard lock(mutex_);
    return devices_[device].fraction;
  }

  void observe_failures(MemoryObserver observer) {
    std::lock_guard lock(mutex_);
    failure_observers_.push_back(std::move(observer));
  }

  void observe_rejections(MemoryObserver observer) {
    std::lock_guard lock(mutex_);
    rejection_observers_.push_back(std::move(observer));
  }

  std::atomic<int64_t>& rejections(int device) { return devices_[device].rejections; }

  [[noreturn]] void fail(int device, size_t bytes, cudaStream_t stream, const char* reason) {
    const DeviceMemory memory(device);
    const size_t tensors = rmm_ext_get_statistics(device).allocated_bytes[RMM_EXT_ALL].current;
    const size_t allowed = std::min(memory.usage.cap_bytes, memory.total);

    history().note(Action::OOM, device, memory.free, bytes, stream, kNoPool);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes), tensors, memory.usage.held_bytes,
                                     c10::Device(c10::kCUDA, static_cast<DeviceIndex>(device)));
    // Observers take the GIL and take snapshots, so they run with no lock held.
    if (limit_counts_as_rejection() && memory.live() + bytes > allowed) {
      ++rejections(device);
      for (const auto& observer : copy(rejection_observers_))
        observer(device, bytes, memory.usage.held_bytes, memory.total);
    }
    for (const auto& observer : copy(failure_observers_))
      observer(device, bytes, allowed, memory.free);
    const auto advice = rmm_ext_advise(device, bytes, reason);
    C10_THROW_ERROR(OutOfMemoryError, message(device, bytes, memory, advice.data()));
  }

 private:
  std::vector<MemoryObserver> copy(const std::vector<MemoryObserver>& observers) {
    std::lock_guard lock(mutex_);
    return observers;
  }

  // Tools parse the first two sentences, so those keep the shape of PyTorch's.
  static std::string message(int device, size_t bytes, const DeviceMemory& memory,
                             const char* explanation) {
    using c10::CachingAllocator::format_size;
    return c10::str("CUDA out of memory. Tried to allocate ", format_size(bytes), ". GPU ", device,
                    " has a total capacity of ", format_size(memory.total), " of which ",
                    format_size(memory.free), " is free.\n", explanation);
  }

  std::mutex mutex_;
  struct {
    double fraction = 1;
    std::atomic<int64_t> rejections{0};
  } devices_[kMaxDevices];
  std::vector<MemoryObserver> failure_observers_, rejection_observers_;
};

inline Limits& limits() { return immortal<Limits>(); }

}  // namespace rmm_ext::adaptor
