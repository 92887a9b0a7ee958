// Keeps NCCL from registering the default pool's memory. NCCL remembers a buffer by its address,
// and our pool can put other pages behind one. Over another resource, each tensor is a segment.
#pragma once

#include <c10/core/AllocatorConfig.h>

#include <algorithm>
#include <mutex>

#include "core.hpp"

namespace rmm_ext::adaptor {

using CommonSettings = c10::CachingAllocator::AcceleratorAllocatorConfig;

// Both of torch's NCCL backends take this setting to mean that only private pools may be
// registered. nccl2 reads it once, after it has allocated and maybe before torch has started us.
// A program that has turned it off gets memory that NCCL may register: see ../settings.py.
inline void declare_segments_expandable() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::string others = CommonSettings::last_allocator_settings();
    if (CommonSettings::use_expandable_segments() ||
        others.find("expandable_segments") != std::string::npos)
      return;
    others.erase(others.find_last_not_of(", ") + 1);
    // Not setAllocatorSettings, which would check a `backend` among the others against our name.
    CommonSettings::instance().parseArgs(others + (others.empty() ? "" : ",") +
                                         "expandable_segments:True");
  });
}

inline bool holds_pages() {
  for (int device = 0; device < device_count; ++device)
    if (std::ranges::any_of(rmm_ext_snapshot(device), &rmm_ext_segment::paged)) return true;
  return false;
}

// NCCL registers the pages that it finds at its start, and hears of no others.
inline void warn_if_default_pool_may_be_registered() {
  if (CommonSettings::use_expandable_segments() || !holds_pages()) return;
  TORCH_WARN(
      "expandable_segments was turned off before NCCL started, so NCCL may register addresses "
      "whose pages rmm_ext moves, and then send the wrong data. Leave it on, or start NCCL first.");
}

}  // namespace rmm_ext::adaptor
