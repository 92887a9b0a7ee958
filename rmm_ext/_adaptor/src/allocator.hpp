// torch's allocator interface, each function handed to the part that does the work.
//
// Left to torch's defaults: markCaptureBegin and markCaptureEnd, since routes.hpp tells captures
// apart under every release; isCaptureContext and getMemoryInfo, which ask the driver; and
// restoreExpandableSegment, which raises, as it concerns segments that only torch's allocator
// makes.
#pragma once

#include <c10/util/env.h>

#include "mem_pool_backend.hpp"
#include "private_pools.hpp"
#include "regions/lazy_caches.hpp"
#include "sharing.hpp"
#include "snapshot.hpp"
#include "statistics.hpp"

namespace rmm_ext::adaptor {

class Allocator final : public AnyReleaseAllocator {
 public:
  // Other packages test for this name before they rely on the native allocator's internals.
  std::string name() override { return "pluggable"; }

  void init(int devices) override {
    if (!is_global() || device_count >= devices) return;
    TORCH_CHECK(devices <= kMaxDevices, "torch supports at most ", kMaxDevices, " GPUs");
    if (device_count == 0) {
      declare_segments_expandable();
      c10::SetAllocator(c10::kCUDA, this, UINT8_MAX);  // where torch.accelerator looks
      if (c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true) enable_caching(false);
    }
    // For a start from C++, and for torch 2.10, which does not show ../settings.py earlier calls.
    const double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
    for (int device = device_count; fraction < 1 && device < devices; ++device)
      limits().set_fraction(device, fraction);
    device_count = devices;
  }
  bool initialized() override { return device_count > 0; }

  // ---- Allocating and freeing ----

  [[gnu::flatten]] c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = current_device();
    if (any_region_open.load(std::memory_order_relaxed)) [[unlikely]]
      return owning(allocate_beside_regions(bytes, device, __builtin_return_address(0)), device);
    return owning(allocate_block(bytes, device, current_stream(device)), device);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }
  void* raw_alloc(size_t bytes) override {
    return raw_alloc_with_stream(bytes, current_stream(current_device()));
  }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return is_global() ? allocate_block(bytes, current_device(), stream)
                       : mem_pool_backend::allocate(bytes, current_device(), stream);
  }
  void raw_delete(void* ptr) override {
    try {
      if (is_global()) return free_block(ptr);
      mem_pool_backend::free(ptr);
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK(false, "invalid device pointer: ", ptr, ". ", error.what());
    }
  }
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    return bytes ? allocate_at(current_device(), address, bytes) : allocate(0);
  }
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (!data.get()) return;
    with_torch_errors(
        [&] { rmm_ext_record_stream(data.get(), handle_of(stream), stream.device_index()); });
  }
  void enable(bool enabled) override { enable_caching(enabled); }
  bool isEnabled() const override { return caching_enabled; }
  void* getBaseAllocation(void* ptr, size_t* bytes) override {
    rmm_ext_segment segment;
    TORCH_CHECK(rmm_ext_find_segment(ptr, &segment), "invalid device pointer: ", ptr);
    if (bytes) *bytes = segment.bytes;
    return segment.ptr;
  }

  // ---- Giving back and limits ----

  void emptyCache(MempoolId_t pool) override {
    if (!initialized()) return;
    const History::Cause cause(history().gather(History::Level::ALL));
    if (pool != kNoPool) return return_dead_pools();
    routes().settle_failed_captures();
    with_torch_errors(rmm_ext_empty_cache);
  }
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    *largest = std::max(*largest, DeviceMemory(checked(device)).largest_request());
  }
  double getMemoryFraction(DeviceIndex device) override {
    return limits().fraction(checked(device));
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    with_torch_errors([&] { limits().set_fraction(checked(device), fraction); });
  }
  void attachOutOfMemoryObserver(MemoryObserver observer) override {
    limits().observe_failures(std::move(observer));
  }
  void attachOomRejectionObserver(MemoryObserver observer) override {
    limits().observe_rejections(std::move(observer));
  }

  // ---- Statistics ----

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    return statistics_of(checked(device));
  }
  void resetAccumulatedStats(DeviceIndex device) override { reset_totals(checked(device)); }
  void resetPeakStats(DeviceIndex device) override { rmm_ext_reset_peaks(checked(device)); }
  // These are the segments that belong to one stream each. The pool's pages belong to none.
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    checked(device);
    return {};
  }

  // ---- History ----

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return snapshot_of(pool, with_traces);
  }
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                     History::Level when, bool clear,
                     const std::vector<std::string>& skipped) override {
    history().configure(enabled, gather, max_entries, when, clear, skipped);
  }
  bool isHistoryEnabled() override { return History::enabled(); }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    warn_if_default_pool_may_be_registered();
    history().attach(std::move(tracker));
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& md) override {
    history().annotate_time(md);
  }
  void pushCompileContext(std::string& context) override {
    if (History::enabled()) History::compile_contexts.push_back(context);
  }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  bool supportsUserMetadata() override { return true; }
  void setUserMetadata(const std::string& metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }
  void annotateMemory(const void* ptr, const std::string& metadata) override {
    history().annotate_block(live_block(ptr), metadata);
  }
  Context getContextForPointer(const void* ptr) override {
    rmm_ext_block block;
    return rmm_ext_find_block(ptr, &block) ? history().block_context(ptr) : nullptr;
  }

  // ---- Private pools ----

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> allocator) override {
    rmm_ext_segment_source source;
    if (allocator && allocator.get() != this) source = segment_source(std::move(allocator));
    rmm_ext_retain_pool(checked(device), pool, std::move(source));
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lend) override {
    with_torch_errors([&] { rmm_ext_set_pool_use_on_oom(checked(device), pool, lend); });
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           std::function<bool(cudaStream_t)> accepts) override {
    with_torch_errors([&] { routes().begin(checked(device), pool, std::move(accepts)); });
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    with_torch_errors([&] { routes().end(checked(device), pool); });
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    with_torch_errors([&] { rmm_ext_release_pool(checked(device), pool); });
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return with_torch_errors([&] { return rmm_ext_pool_users(checked(device), pool); });
  }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    with_torch_errors([&] { rmm_ext_set_pool_no_split(checked(device), pool); });
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return live_blocks_are(checked(device), pool, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
    return std::make_shared<Checkpoint>(checked(device), pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(checkpoint, "this checkpoint was taken by another allocator");
    return checkpoint->restore(checked(device));
  }

  // ---- Other devices and processes ----

  void enablePeerAccess(DeviceIndex accessor, DeviceIndex owner) override {
    with_torch_errors([&] { sharing().enable_peer_access(accessor, owner); });
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || to_device == from_device)
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }
  caching::ShareableHandle shareIpcHandle(void* ptr) override {
    return with_torch_errors([&] { return Sharing::share(ptr); });
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return with_torch_errors([&] { return sharing().open(handle); });
  }

 private:
  bool is_global() const { return caching::get() == this; }
};

}  // namespace rmm_ext::adaptor
