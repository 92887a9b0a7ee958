#include "pools/ledger/ledger.hpp"

namespace rmm_ext {
namespace {

// The caller holds the lock of `likely_device`.
int device_of_stream(CUstream stream, int likely_device) {
  if (is_default_stream(stream) || stream == CU_STREAM_PER_THREAD) {
    const int current = current_device();
    return current < 0 ? likely_device : current;
  }
  if (Device::of(likely_device).captures.any()) return likely_device;  // asking is not safe
  ScopedContext likely(likely_device);
  CUcontext context = nullptr;
  if (driver().stream_context(stream, &context)) return likely_device;
  const ScopedContext of_stream(context);
  return current_device();
}

void add_use(Entry& entry, Use use) {
  if (std::ranges::count(entry.uses, use) == 0) entry.uses.push_back(use);
}

}  // namespace

inline bool Ledger::search(int likely_device, auto visit) {
  const auto visit_device = [&](int index) {
    Ledger* ledger = if_made(index);
    if (!ledger) return false;
    Device::Guard guard(ledger->device);
    return visit(*ledger);
  };
  if (unsigned(likely_device) >= max_devices) likely_device = last_device_;
  if (visit_device(likely_device)) [[likely]]
    return true;
  for (int index = 0; index < max_devices; ++index) {
    if (index == likely_device || !visit_device(index)) continue;
    last_device_ = index;
    return true;
  }
  return false;
}

void Ledger::allocate_at(void* ptr, std::size_t bytes) {
  Device::Guard guard(device);
  open_entry(bytes, nullptr, [&](Entry& entry) {
    for (const auto& [_, pool] : private_pools.all())
      if (pool->take_at(entry, ptr)) return;
    throw std::invalid_argument(
        "rmm_ext: a block cannot be restored, as its place in the private pool is taken, paused or "
        "gone.");
  });
}

void Ledger::deallocate(void* ptr, int device) {
  if (!ptr || in_forked_child()) return;
  const bool found = search(device, [&](Ledger& ledger) {
    Entry* entry = ledger.live_.take(ptr);
    if (entry) ledger.close_entry(entry);
    return entry != nullptr;
  });
  if (!found) throw_not_live(ptr, "PyTorch block");
}

inline void Ledger::close_entry(Entry* entry) noexcept {
  if (!entry->paused) count_allocated<&Stat::remove>(*entry);
  // Another resource's free may synchronise, which would invalidate a capture.
  if (!entry->uses.empty() || (entry->source == Entry::Source::foreign && device.captures.any()))
      [[unlikely]] {
    if (!reuses_in_capture || !device.captures.any() || !captured.add(entry)) pending.add(entry);
    return;
  }
  complete_free(entry);
}

inline void Ledger::complete_free(Entry* entry) noexcept {
  if (entry->source == Entry::Source::private_pool) {
    private_pools.give(*entry);
  } else {
    sources.give_back(*entry);
  }
  if (!entry->is_segment()) [[likely]] {
    if (!entry->paused) count_active<&Stat::remove>(*entry);
    profile.remove(entry->sample, entry->request.bytes);
    if (anyone_listens()) [[unlikely]]
      budget.post(entry->event(Event::Kind::freed));
  }
  entries_.give(entry);
}

// Returns whether the entry has changed.
bool Ledger::follow_pause(Entry& entry, bool is_live) noexcept {
  const bool paused = entry.backing && entry.backing->is_paused();
  if (std::exchange(entry.paused, paused) == paused) return false;
  if (entry.source != Entry::Source::private_pool)
    budget.torch_bytes += paused ? -entry.request.bytes : entry.request.bytes;
  if (entry.is_segment()) return true;
  if (paused) {
    if (is_live) count_allocated<&Stat::remove>(entry);
    count_active<&Stat::remove>(entry);
  } else {
    if (is_live) count_allocated<&Stat::add>(entry);
    count_active<&Stat::add>(entry);
  }
  return true;
}

void Ledger::follow_pauses() noexcept {
  using enum Event::Kind;
  live_.for_each([&](Entry& entry) { follow_pause(entry, true); });
  pending.for_each([&](Entry& entry) { follow_pause(entry, false); });
  for (const auto& freed : captured.all()) follow_pause(*freed.entry, false);
  // Whoever has registered a segment's pages must hear that they have gone, and come back as
  // others.
  for (const auto& [_, pool] : private_pools.all())
    for (const auto& [_, segment] : pool->segments()) {
      if (!follow_pause(*segment.entry, false)) continue;
      budget.post(segment.entry->event(segment.entry->paused ? segment_paused : segment_resumed));
    }
}

void Ledger::collect_captured(CUstream stream) {
  captured.collect(stream, [&](Entry* entry) { complete_free(entry); });
}

bool Ledger::collect(Device::Guard& guard, bool block_host) {
  if (!captured.empty()) collect_captured(nullptr);
  if (block_host) private_pools.split_dead();
  if (pending.empty() && !private_pools.any_dead()) return false;
  const auto complete = [&](Entry* entry) { complete_free(entry); };
  pending.collect(block_host, complete);
  if (private_pools.any_dead() && !device.captures.any()) {
    private_pools.dismantle_dead();
    guard.unlocked([] {});  // those who registered a segment hear of it before it is used again
    pending.collect(block_host, complete);
  }
  guard.unlocked([] {});  // other resources get their blocks back
  return true;
}

bool Ledger::find(const void* ptr, const std::function<void(int, Entry&)>& visit) {
  if (!ptr || in_forked_child()) return false;
  return search(-1, [&](Ledger& ledger) {
    Entry* entry = ledger.live_.find(ptr);
    if (entry) visit(ledger.device.index, *entry);
    return entry != nullptr;
  });
}

void Ledger::record_stream(void* ptr, CUstream stream, int stream_device) {
  find(ptr, [&](int device, Entry& entry) {
    if (stream_device < 0) stream_device = device_of_stream(stream, device);
    // Another thread may free the block. The default stream waits for each thread's own.
    if (stream == CU_STREAM_PER_THREAD) return add_use(entry, {stream_device, false, nullptr});
    if (stream_device == device && stream == entry.request.stream) return;
    // Without an event for a whole device, trust the stream to last, as PyTorch does.
    const bool lasts =
        Device::of(stream_device).streams.is_permanent(stream) || !driver().context_record_event;
    add_use(entry, {stream_device, !lasts, lasts ? stream : nullptr});
  });
}

void Ledger::record_device(void* ptr) {
  find(ptr, [](int device, Entry& entry) { add_use(entry, {device, true, nullptr}); });
}

}  // namespace rmm_ext
