// Regions by name, for Cython.
#pragma once

#include "pools/pause.hpp"
#include "pools/pools.hpp"

namespace rmm_ext {

// Null for an empty name, which stands for the whole pool.
inline const Region* region_or_all(const std::string& name) {
  return name.empty() ? nullptr : &Region::existing(name);
}

// The live bytes that a pause has left in place, because they come from cudaMalloc. Those of a
// region with `legacy_ipc` are meant to stay, and do not count.
inline std::size_t bytes_left_by_pause(int device, const Region* region) {
  Members& members = Members::of(device);
  Device::Guard guard(members.device);
  std::size_t bytes = 0;
  for (const auto& member : members.all())
    if (member->kind.from_malloc && !member->is_running() &&
        (!region || member->kind.region == region))
      bytes += member->pool.counters().live_bytes;
  return bytes;
}

// The bytes that the region holds on each device where it has been used, and is running or not.
inline std::map<int, std::size_t> held_by_region(const Region& region, bool is_running) {
  std::map<int, std::size_t> held;
  for (int device = 0; device < max_devices && !in_forked_child(); ++device) {
    Members* const members = Members::if_made(device);
    if (!members) continue;
    Device::Guard guard(members->device);
    for (const auto& member : members->all())
      if (member->kind.region == &region && member->is_running() == is_running)
        held[device] += member->held_bytes();
  }
  return held;
}

// Adds idle pages until the region holds that much, if they fit.
inline void grow_region(int device, const Region& region, std::size_t bytes) {
  Members& members = Members::of(device);
  Device::Guard guard(members.device);
  for (const auto& member : members.all())
    if (member->kind.region == &region) bytes = excess(bytes, member->held_bytes());
  if (!bytes || !members.newest()) return;
  Pool& pool = members.pool_for(*members.newest(), {0, nullptr, Client::torch, {}, &region}).pool;
  if (pool.layout == Layout::paged && bytes <= obtainable_memory(device))
    pool.add_idle_pages(bytes);
}

inline void set_region_margin(const Region& region, std::size_t bytes) noexcept {
  region.margin_bytes = bytes;
}

struct SavedBytes {
  bool is_ours = false, is_paused = false;
  std::shared_ptr<char> on_host;  // null unless it was kept by a pause, or retained after one
};

inline SavedBytes find_saved(int device, std::uintptr_t address, std::size_t bytes) {
  Members& members = Members::of(device);
  Device::Guard guard(members.device);
  const Range range{address, bytes};
  const Member* const member = members.containing(range.pointer());
  if (!member) return {};
  const HostCopy* copy = member->pausing.contents.get();
  if (!member->is_paused() && member->spare_copy && member->spare_copy->is_retained)
    copy = member->spare_copy.get();
  return {true, member->is_paused(), copy ? copy->find(range) : nullptr};
}

}  // namespace rmm_ext
