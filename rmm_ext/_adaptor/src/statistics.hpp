// torch.cuda.memory_stats
#pragma once

#include "limits.hpp"

namespace rmm_ext::adaptor {

inline c10::CachingAllocator::StatArray to_torch(const rmm_ext_stats& counted) {
  using c10::CachingAllocator::StatType;
  static_assert(int(StatType::AGGREGATE) == RMM_EXT_ALL &&
                int(StatType::SMALL_POOL) == RMM_EXT_SMALL &&
                int(StatType::LARGE_POOL) == RMM_EXT_LARGE);
  c10::CachingAllocator::StatArray stats;
  for (int kind = 0; kind < RMM_EXT_SIZE_KINDS; ++kind) {
    stats[kind].current = counted[kind].current;
    stats[kind].peak = counted[kind].peak;
    stats[kind].allocated = counted[kind].added;
    stats[kind].freed = counted[kind].removed;
  }
  return stats;
}

// The figures for split and oversize blocks stay zero, as with torch's expandable segments.
inline caching::DeviceStats statistics_of(int device) {
  const rmm_ext_statistics core = rmm_ext_get_statistics(device);
  caching::DeviceStats stats;
  stats.allocation = to_torch(core.allocations);
  stats.allocated_bytes = to_torch(core.allocated_bytes);
  stats.active = to_torch(core.active);
  stats.active_bytes = to_torch(core.active_bytes);
  stats.requested_bytes = to_torch(core.requested_bytes);
  stats.segment = to_torch(core.segments);
  stats.reserved_bytes = to_torch(core.reserved_bytes);
  stats.num_alloc_retries = core.retries;
  stats.num_ooms = core.failures;
  stats.num_device_alloc = core.segments[RMM_EXT_ALL].added;
  stats.num_device_free = core.segments[RMM_EXT_ALL].removed;
  stats.max_split_size = -1;  // torch's way to say that any block may be split
  set_rejections(stats, limits().rejections(device));
  for (const auto& [pool, reserved] : rmm_ext_private_pool_statistics(device))
    set_private_pool_bytes(stats, pool, to_torch(reserved));
  return stats;
}

inline void reset_totals(int device) {
  rmm_ext_reset_totals(device);
  limits().rejections(device) = 0;
}

}  // namespace rmm_ext::adaptor
