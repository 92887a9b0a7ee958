#pragma once

#include <rmm/cuda_device.hpp>

#include "resources/foreign_resource.hpp"

namespace rmm_ext {

// Serves PyTorch on one device from the resource that RMM has for it now, unless a route leads to a
// private pool. The ledger keeps the blocks, and frees them.
class TorchResource : public PerDevice<TorchResource> {
 public:
  explicit TorchResource(int device) : pools_(Pools::of(device)) {}
  static TorchResource& of(int device);
  static TorchResource& of(rmm::cuda_device_id device) { return of(device.value()); }

  void* allocate(std::size_t bytes, CUstream stream);

 private:
  void* allocate_unchecked(std::size_t bytes, CUstream stream);

  // These find memory for the entry's request. They release the lock while another resource runs.
  void place(Device::Guard& guard, Entry& entry);
  void place_after_failure(Device::Guard& guard, Entry& entry);
  void take(Device::Guard& guard, Entry& entry);
  bool take_from_foreign(Device::Guard& guard, Entry& entry);
  void take_from_private_pool(Device::Guard& guard, Entry& entry);
  void take_from_source(Device::Guard& guard, Entry& segment, const PrivatePool& pool);
  // Of a segment that can be lengthened in place. False unless our pool can do that.
  bool take_extensible(Entry& segment);
  bool extend_segment(PrivatePool& pool, const Request& request);

  const AnyResource& installed();
  // Null unless the resource is ours. No swap can destroy it while we hold the lock.
  Family* installed_family();

  Pools& pools_;
  Ledger& ledger_ = pools_.ledger;
  Device& device_ = pools_.device;
  const AnyResource* slot_ = nullptr;  // in RMM's registry; read only under the registry's lock
  std::weak_ptr<ForeignResource> last_foreign_;
  const Member* failed_member_ = nullptr;  // which has just run out of memory; only for comparing
  std::size_t failed_bytes_ = 0;           // of the segment, if one was needed
};

}  // namespace rmm_ext
