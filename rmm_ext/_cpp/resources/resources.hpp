// Our RMM resources.
#pragma once

#include <atomic>
#include <cuda/memory_resource>
#include <cuda/stream>
#include <functional>
#include <memory>
#include <mutex>
#include <rmm/aligned.hpp>
#include <rmm/resource_ref.hpp>
#include <unordered_set>

#include "pools/pools.hpp"

namespace rmm_ext {

using AnyResource = cuda::mr::any_resource<cuda::mr::device_accessible>;

// The rest of RMM's resource concept, given `allocate`, `deallocate` and `device`.
template <class Derived>
struct ResourceBase {
  void* allocate_sync(std::size_t bytes, std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) {
    auto& self = static_cast<Derived&>(*this);
    void* ptr = self.allocate(cuda::stream_ref{CU_STREAM_LEGACY}, bytes, alignment);
    try {
      ScopedContext context(self.device());
      driver().stream_synchronize.checked(self.device(), CU_STREAM_LEGACY);
    } catch (...) {
      deallocate_sync(ptr, bytes, alignment);
      throw;
    }
    return ptr;
  }

  void deallocate_sync(void* ptr, std::size_t bytes,
                       std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept {
    static_cast<Derived&>(*this).deallocate(cuda::stream_ref{CU_STREAM_LEGACY}, ptr, bytes,
                                            alignment);
  }

  friend constexpr void get_property(const Derived&, cuda::mr::device_accessible) noexcept {}
};

// A family of pools as an RMM resource. Copies share it, and it lives as long as any of them.
class PoolResource : public ResourceBase<PoolResource> {
 public:
  PoolResource(int device, const PoolOptions& options);

  void* allocate(cuda::stream_ref stream, std::size_t bytes,
                 std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT);
  void deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                  std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept;
  bool operator==(const PoolResource& other) const noexcept { return state_ == other.state_; }

  // Throws std::invalid_argument unless `ptr` is live or null.
  void deallocate_checked(void* ptr, CUstream stream);

  void configure(const PoolOptions& options) { state_->pools.configure(family(), options); }

  FamilyStats glance();  // makes no driver call, so any thread may do it during any capture
  // These first take back what PyTorch has freed and its recorded streams are done with.
  FamilyStats stats();
  FamilyStats reset_peaks();  // returns the stats as they were
  std::size_t trim() { return state_->pools.trim(&family()); }

  int device() const noexcept { return state_->pools.device.index; }
  Family& family() const noexcept {
    return *state_->family;
  }  // for those who hold the device's lock
  rmm::device_async_resource_ref ref() noexcept;

 private:
  struct State {
    State(int index, const PoolOptions& options);
    ~State();  // takes the device's lock

    Pools& pools;
    PointerMap<Block> live;
    std::shared_ptr<Family> family;
  };

  void* place(Request request);

  std::shared_ptr<State> state_;
};

// Forwards to a resource that is built at the first allocation, so that a process can be set up
// for any GPU without touching one. It stays in RMM's registry: libraries keep references into it.
class DeferredResource : public ResourceBase<DeferredResource> {
 public:
  // May run on several threads at once, and must give each the same resource.
  using Build = std::function<AnyResource()>;

  DeferredResource(int device, Build build);

  void* allocate(cuda::stream_ref stream, std::size_t bytes,
                 std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT);
  void deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                  std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept;
  bool operator==(const DeferredResource& other) const noexcept { return state_ == other.state_; }

  AnyResource& target() const;  // may take the GIL: hold no lock
  AnyResource* target_if_built() const noexcept { return state_->target.load(); }
  int device() const noexcept { return state_->device; }
  rmm::device_async_resource_ref ref() noexcept;

 private:
  struct State {
    int device;
    Build build;
    std::atomic<AnyResource*> target{nullptr};
    ~State() { delete target.load(); }
  };

  std::shared_ptr<State> state_;
};

// Sends PyTorch's requests to one resource, and those of all other libraries to another.
class SplitResource : public ResourceBase<SplitResource> {
 public:
  SplitResource(int device, rmm::device_async_resource_ref for_torch,
                rmm::device_async_resource_ref for_others);

  void* allocate(cuda::stream_ref stream, std::size_t bytes,
                 std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT);
  void deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                  std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT) noexcept;
  bool operator==(const SplitResource& other) const noexcept { return state_ == other.state_; }

  const AnyResource& for_torch() const noexcept { return state_->for_torch; }
  int device() const noexcept { return state_->device; }
  rmm::device_async_resource_ref ref() noexcept;

 private:
  struct State {
    int device;
    AnyResource for_torch, for_others;
    std::mutex mutex{};
    std::unordered_set<void*> blocks_of_torch{};
  };

  std::shared_ptr<State> state_;
};

// The request of PyTorch's that this thread is passing through other resources, or null.
extern thread_local const Request* outer_request;

}  // namespace rmm_ext
