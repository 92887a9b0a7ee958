#pragma once

#include <unordered_map>

#include "resources/resources.hpp"

namespace rmm_ext {

// Shows the profile what other libraries take from a resource that is not ours, and explains its
// failures. PyTorch's requests pass by, since the ledger has them.
class WatchedResource : public ResourceBase<WatchedResource> {
 public:
  WatchedResource(int device, rmm::device_async_resource_ref target);

  void* allocate(cuda::stream_ref stream, std::size_t bytes,
                 std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT);
  void deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                  std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept;
  bool operator==(const WatchedResource& other) const noexcept { return state_ == other.state_; }

  int device() const noexcept { return state_->ledger.device.index; }
  rmm::device_async_resource_ref ref() noexcept;

 private:
  struct State {
    ~State();

    Ledger& ledger;
    AnyResource target;
    std::unordered_map<const void*, std::size_t> live;  // under the device's lock
  };

  std::shared_ptr<State> state_;
};

}  // namespace rmm_ext
