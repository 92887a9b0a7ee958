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

}  // namespace rmm_ext
