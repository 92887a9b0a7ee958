// Everything that differs between the releases of torch that we support.
//
// Nothing here tests a version number, so that nightly and vendor builds work too. A member that
// only some releases have is found with `requires`. A virtual function is declared in each form
// that it has had, without `override`: the form that the installed torch knows overrides it, and
// the older forms call the newest.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <optional>
#include <string>
#include <vector>

namespace rmm_ext::adaptor {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using caching::CUDAAllocator;
using caching::TraceEntry;
using Action = TraceEntry::Action;
using Context = std::shared_ptr<c10::GatheredContext>;
using MemoryObserver = std::function<void(int64_t device, size_t, size_t, size_t)>;

class AnyReleaseAllocator : public CUDAAllocator {
 public:
  // torch 2.10
  caching::SnapshotInfo snapshot(MempoolId_t pool) { return snapshot(pool, true); }
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* source) {
    createOrIncrefPool(device, pool, std::shared_ptr<CUDAAllocator>(source, [](CUDAAllocator*) {}));
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) { setUseOnOOM(device, pool, true); }
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                     caching::RecordContext when, bool clear) {
    recordHistory(enabled, gather, max_entries, when, clear, {});
  }

  // Since 2.11. Being virtual here, these and the next can be overridden under any release.
  virtual caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) = 0;
  virtual void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) = 0;
  virtual void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lend) = 0;
  virtual void recordHistory(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                             caching::RecordContext when, bool clear,
                             const std::vector<std::string>& skipped) = 0;

  // Added after 2.11
  virtual void attachOomRejectionObserver(MemoryObserver observer) = 0;
  virtual Context getContextForPointer(const void* ptr) = 0;
  virtual bool supportsUserMetadata() = 0;
  virtual void annotateMemory(const void* ptr, const std::string& metadata) = 0;
  virtual c10::DataPtr allocateWithAddress(size_t bytes, void* address) = 0;
};

// Since 2.11
void set_segment_serial(auto& segment, int64_t serial) {
  if constexpr (requires { segment.registration_counter; })
    segment.registration_counter = static_cast<int32_t>(serial);
}

// The rest were added after 2.11.

template <class Entry = TraceEntry>
constexpr std::optional<Action> annotate_action() {
  if constexpr (requires { Entry::ANNOTATE; }) return Entry::ANNOTATE;
  return std::nullopt;
}

template <class Config = caching::CUDAAllocatorConfig>
bool limit_counts_as_rejection() {
  if constexpr (requires { Config::throw_on_cudamalloc_oom(); })
    return Config::throw_on_cudamalloc_oom();
  return false;
}

void set_rejections(auto& statistics, int64_t count) {
  if constexpr (requires { statistics.num_oom_rejections; }) statistics.num_oom_rejections = count;
}

void set_private_pool_bytes(auto& statistics, MempoolId_t pool, const auto& reserved) {
  if constexpr (requires { statistics.reserved_bytes_by_private_pools; })
    statistics.reserved_bytes_by_private_pools[pool] = reserved;
}

template <class Config = c10::CachingAllocator::AcceleratorAllocatorConfig>
void describe_pinned_memory_limits(auto& description) {
  if constexpr (requires { description.max_round_threshold, Config::pinned_max_cached_size(); }) {
    description.max_round_threshold = Config::pinned_max_round_threshold();
    description.max_cached_size = Config::pinned_max_cached_size();
  }
}

// Makes a storage raise when it is asked for its address, until `allow_address`. Where a release
// has no call to undo that, the private flag is cleared.
template <class Storage>
constexpr bool has_undo = requires(Storage& s) { s.clear_data_ptr_access_error_msg_(); };
template <class Storage>
constexpr bool has_flag = requires(Storage& s) { s.throw_on_immutable_data_ptr_ = false; };

template <class Storage>
void refuse_address(Storage& storage, const char* message) {
  if constexpr (has_undo<Storage> || has_flag<Storage>)
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);  // it releases nothing
}

template <class Storage>
void allow_address(Storage& storage) {
  if constexpr (has_undo<Storage>) {
    storage.clear_data_ptr_access_error_msg_();
  } else if constexpr (has_flag<Storage>) {
    storage.throw_on_immutable_data_ptr_ = false;
  }
}

}  // namespace rmm_ext::adaptor
