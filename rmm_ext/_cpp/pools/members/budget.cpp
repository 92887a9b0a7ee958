#include "pools/members/budget.hpp"

namespace rmm_ext {

Budget::Cap Budget::cap(const Share* share) const noexcept {
  if (share && share->maximum_bytes <= limit) return {share->maximum_bytes, "maximum_pool_size"};
  return {limit, "set_per_process_memory_fraction"};
}

OutOfMemory Budget::refusal(std::size_t bytes, const Share* share) const {
  const std::size_t live = torch_bytes + other_bytes;
  std::string text = "rmm_ext cannot allocate " + format_bytes(bytes) + " on GPU " +
                     std::to_string(device_.index) + ": ";
  if (share) text += "its pool has " + format_bytes(live) + " live and holds ";
  text += format_bytes(share ? share->held.bytes : held.current());
  if (!share) text += " is in use";
  if (cap(share).bytes >= capacity) {
    text += " of the device's " + format_bytes(capacity) + ".";
  } else if (cap(share).bytes == limit) {
    text += ", and set_per_process_memory_fraction allows " + format_bytes(limit) + ".";
  } else {
    text += ", and maximum_pool_size is " + format_bytes(share->maximum_bytes) +
            " (usable in pages of 2.00 MiB).";
  }
  if (share && share->maximum_host_bytes)
    text += " Of the host's memory, overflow allows " + format_bytes(share->maximum_host_bytes) +
            ", and " + format_bytes(host_bytes) + " is in use.";
  return OutOfMemory(text);
}

void Budget::hold(Share* share, Size size, std::size_t bytes) noexcept {
  segments.add(size, 1);
  held.add(size, bytes);
  if (share) share->held.add(bytes);
}

void Budget::release(Share* share, Size size, std::size_t bytes) noexcept {
  reserved();
  segments.remove(size, 1);
  held.remove(size, bytes);
  if (share) share->held.bytes -= bytes;
}

const Stat& Budget::reserved() noexcept {
  const std::size_t active = torch.active_bytes.current();
  const auto active_small = std::size_t(torch.active_bytes.read(small).current);
  const std::size_t all =
      std::max({excess(held.current() + host_bytes, other_bytes), torch_bytes, active});
  // Pages and segments can hold blocks of the other size, and then count with them.
  const std::size_t for_small =
      std::clamp(std::size_t(held.read(small).current), active_small, all - active + active_small);
  reserved_.set(for_small, all - for_small);
  reserved_.raise_peaks_to(torch.active_bytes);
  return reserved_;
}

void Budget::reset(void (Stat::*part)()) noexcept {
  reserved();
  for (Stat* stat : {&torch.allocations, &torch.allocated_bytes, &torch.active, &torch.active_bytes,
                     &torch.requested_bytes, &segments, &held, &reserved_})
    (stat->*part)();
  for (auto& [_, stat] : torch.held_by_private_pool) (stat.*part)();
  if (part == &Stat::reset_totals) torch.retries = torch.failures = 0;
}

}  // namespace rmm_ext
