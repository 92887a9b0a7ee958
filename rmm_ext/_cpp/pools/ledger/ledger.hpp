#pragma once

#include "pools/ledger/captured_frees.hpp"
#include "pools/ledger/private_pools.hpp"

namespace rmm_ext {

// PyTorch's blocks on one device, from allocation through recorded streams to the free.
class Ledger : public PerDevice<Ledger> {
 public:
  explicit Ledger(int index) : members(Members::of(index)), profile(Profile::of(index)) {}

  // These take the lock themselves. `device` is only where to look first.
  static void deallocate(void* ptr, int device);
  static void record_stream(void* ptr, CUstream stream, int stream_device);  // which may be -1
  static void record_device(void* ptr);
  // Calls `visit` on the live block, under its device's lock. False if there is none.
  static bool find(const void* ptr, const std::function<void(int device, Entry&)>& visit);
  // Makes a free range of a private pool's segment a live block again.
  void allocate_at(void* ptr, std::size_t bytes);

  // The rest is for those who hold the device's lock.
  // Enters a new block, for which `place` finds the memory.
  void* open_entry(std::size_t requested_bytes, CUstream stream, auto place);
  // Completes what frees it can; with `block_host`, all. False if none were pending.
  bool collect(Device::Guard& guard, bool block_host);
  void collect_captured(CUstream stream);
  // Brings the budget and the listeners up to date with the pools that were paused or resumed.
  void follow_pauses() noexcept;
  const PointerMap<Entry>& live() const noexcept { return live_; }

  Members& members;
  Device& device = members.device;
  Budget& budget = members.budget;
  Profile& profile;
  Sources sources{members};
  PendingFrees pending{device};
  PrivatePools private_pools{members, sources, pending, entries_};
  CapturedFrees captured{device};
  bool reuses_in_capture = false;  // whether any block goes to `captured`

 private:
  using Change = void (Stat::*)(Size, std::size_t) noexcept;

  // Calls `visit(ledger)`, locked, for one device after another until it returns true.
  static bool search(int likely_device, auto visit);

  template <Change change>
  void count_allocated(const Entry& entry) noexcept;
  template <Change change>
  void count_active(const Entry& entry) noexcept;
  bool follow_pause(Entry& entry, bool is_live) noexcept;
  void close_entry(Entry* entry) noexcept;
  void complete_free(Entry* entry) noexcept;

  static inline thread_local int last_device_ = 0;  // where this thread last found a block

  PointerMap<Entry> live_;
  Slab<Entry> entries_;
};

template <Ledger::Change change>
void Ledger::count_allocated(const Entry& entry) noexcept {
  const Size size = size_of(entry.requested_bytes);
  (budget.torch.allocations.*change)(size, 1);
  (budget.torch.allocated_bytes.*change)(size, entry.request.bytes);
}

template <Ledger::Change change>
void Ledger::count_active(const Entry& entry) noexcept {
  const Size size = size_of(entry.requested_bytes);
  (budget.torch.active.*change)(size, 1);
  (budget.torch.active_bytes.*change)(size, entry.request.bytes);
  (budget.torch.requested_bytes.*change)(size, entry.requested_bytes);
}

inline void* Ledger::open_entry(std::size_t requested, CUstream stream, auto place) {
  const std::size_t bytes = round_up(std::min(requested, unlimited / 2), block_alignment);
  Entry* entry = new_entry(entries_, {bytes, stream, Client::torch}, [&](Entry& unplaced) {
    live_.reserve();
    try {
      place(unplaced);
    } catch (...) {
      live_.cancel_reservation();
      throw;
    }
  });
  entry->requested_bytes = requested;
  live_.insert(entry->ptr, entry);
  count_allocated<&Stat::add>(*entry);
  count_active<&Stat::add>(*entry);
  entry->sample = profile.add(entry->request);
  if (anyone_listens()) [[unlikely]]
    budget.post(entry->sample.on(entry->event(Event::Kind::allocated)));
  return entry->ptr;
}

}  // namespace rmm_ext
