#pragma once

#include "pools/members/member.hpp"

namespace rmm_ext {

// The pools of one device: a family for the resource in use, and more while a swap leaves blocks
// alive. The caller holds the device's lock.
class Members : public PerDevice<Members> {
 public:
  explicit Members(int index) : device(Device::of(index)), budget(device) {}

  // Throws CudaError if the GPU has no virtual memory, or the driver refuses overflow's pages.
  std::shared_ptr<Family> add_family(const PoolOptions& options);
  void set_options(Family& family, const PoolOptions& options);
  void add_initial_pages(Family& family);  // as far as they are missing; throws OutOfMemory
  // No resource refers to it any more. Each of its pools goes once PyTorch has nothing in it.
  void replace(Family& family) noexcept;
  void destroy_unused_later() noexcept { device.call_unlocked(destroy_unused); }
  static void destroy_unused(int device) noexcept;  // takes the lock itself

  unsigned needs() const noexcept {
    return own_needs | needs_of_libraries.load(std::memory_order_relaxed);
  }
  // Makes it at first use. Throws std::runtime_error if the request's region is paused.
  Member& pool_for(Family& family, const Request& request) {
    if (!request.region && !request.overflows && !needs() && family.usual->is_running()) [[likely]]
      return *family.usual;
    return pool_of_kind(family, kind_for(request, needs()));
  }
  const std::shared_ptr<Section>& section_of(Family& family, const Region* region);
  // Whether a request could still go to the pool, once the needs have changed.
  bool is_in_use(const Member& member) const noexcept;
  std::size_t initial_bytes_of(const Member& member) const noexcept;

  const std::vector<std::shared_ptr<Member>>& all() const noexcept { return all_; }
  const std::vector<std::shared_ptr<Family>>& families() const noexcept { return families_; }
  Family* newest() const noexcept { return families_.empty() ? nullptr : families_.back().get(); }
  Member* containing(const void* ptr) const noexcept;

  [[noreturn]] void throw_paused(const Region* region, const char* deed) const;

  Device& device;
  Budget budget;
  unsigned own_needs = 0;  // from PyTorch's settings and this device's peers

 private:
  Member& pool_of_kind(Family& family, PoolKind kind);
  Member& add(Family& family, PoolKind kind);

  std::vector<std::shared_ptr<Member>> all_;
  std::vector<std::shared_ptr<Family>> families_;  // those that are not replaced
  std::optional<HostPageKind> host_pages_;
  bool announced_malloc_ = false;
};

}  // namespace rmm_ext
