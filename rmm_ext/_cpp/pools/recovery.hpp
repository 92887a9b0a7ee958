#pragma once

#include "pools/ledger/ledger.hpp"
#include "pools/overflow.hpp"

namespace rmm_ext {

// What has just failed for lack of memory: a request of any library's, or a resume.
struct Shortage {
  Request& request;
  Family* family = nullptr;        // whose overflow may serve it
  const Member* failed = nullptr;  // which has already done what it can; only for comparing
  Entry* entry = nullptr;          // if it is PyTorch's, so that a MemPool may lend it a gap
  // The resource's failure callbacks: whether to call them, and whether they are still to come.
  bool spills = false, is_passing_through = false;
};

// Getting memory back on one device. The caller holds its lock, which may be released meanwhile.
class Recovery {
 public:
  Recovery(Ledger& ledger, Overflow& overflow) : ledger_(ledger), overflow_(overflow) {}

  // Every failure comes here, from its handler. Each step makes more room than the last and runs
  // `attempt` again. If none helps, this throws what the last attempt did.
  void serve(Device::Guard& guard, Shortage& shortage, auto attempt);

  // Takes back what PyTorch has freed and its recorded streams are done with; with `block_host`,
  // all that it has freed. False if there was nothing.
  bool collect(Device::Guard& guard, bool block_host);
  bool take_back_spare_segments(Device::Guard& guard);  // those that MemPools are not using
  void trim_to_initial_sizes(Device::Guard& guard, const Member* except = nullptr);
  void trim_device_to(std::size_t bytes);
  bool reclaim(Device::Guard& guard, const Shortage& shortage);  // all of those; false for no gain

  // Asks PyTorch's other parts to let tensors go, such as those sent to another process. It is
  // called with no lock held.
  static inline std::atomic<void (*)()> release_tensors{nullptr};

 private:
  Ledger& ledger_;
  Members& members_ = ledger_.members;
  Overflow& overflow_;
};

void Recovery::serve(Device::Guard& guard, Shortage& shortage, auto attempt) {
  std::exception_ptr failure = std::current_exception();
  const auto succeeds = [&] {
    try {
      attempt();
      return true;
    } catch (const std::bad_alloc&) {
      failure = std::current_exception();
      return false;
    }
  };
  // 1. Take back all that is idle or freed, in any pool of the device.
  if (!shortage.request.overflows && reclaim(guard, shortage) && succeeds()) return;
  if (shortage.is_passing_through) std::rethrow_exception(failure);

  // 2. Borrow from a MemPool that allows it.
  if (shortage.entry && ledger_.private_pools.take_as_last_resort(*shortage.entry)) return;

  // 3. Have other libraries spill to the host.
  Spill spill = Spill::nothing;
  while (shortage.spills &&
         (spill = overflow_.spill(guard, shortage.request.bytes)) == Spill::freed)
    if (succeeds()) return;

  // 4. Overflow.
  const auto family = shortage.family ? shortage.family->shared_from_this() : nullptr;
  if (family && family->maximum_host_bytes && spill != Spill::failed) {
    overflow_.begin();
    shortage.request.overflows = true;
    if (succeeds()) return overflow_.announce(shortage.request, *family);
  }

  // What cannot serve this request may serve whoever catches the error.
  trim_to_initial_sizes(guard);
  std::rethrow_exception(failure);
}

}  // namespace rmm_ext
