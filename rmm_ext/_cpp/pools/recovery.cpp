#include "pools/recovery.hpp"

namespace rmm_ext {

bool Recovery::collect(Device::Guard& guard, bool block_host) {
  const bool had_frees = ledger_.collect(guard, block_host);
  if (std::ranges::any_of(members_.all(), [](auto& member) { return member->family->replaced; }))
    guard.unlocked([&] { Members::destroy_unused(members_.device.index); });
  if (!block_host && overflow_.is_active()) overflow_.shrink(nullptr);
  return had_frees;
}

bool Recovery::take_back_spare_segments(Device::Guard& guard) {
  const bool had_segments = ledger_.private_pools.return_spare_segments();
  guard.unlocked([] {});  // those who registered one hear of it before it is used again
  return had_segments;
}

void Recovery::trim_to_initial_sizes(Device::Guard& guard, const Member* except) {
  collect(guard, true);
  for (const auto& member : members_.all())
    if (member.get() != except) member->trim(members_.initial_bytes_of(*member));
}

void Recovery::trim_device_to(std::size_t bytes) {
  for (const auto& member : members_.all())
    if (const std::size_t over = excess(members_.budget.held.current(), bytes))
      // A trim keeps at least what it is told to, in whole pages.
      member->trim(excess(member->held_bytes(), over + member->pool.counters().largest_page));
}

bool Recovery::reclaim(Device::Guard& guard, const Shortage& shortage) {
  const Budget& budget = members_.budget;
  const auto frees = [&] { return budget.torch.allocations.read().removed; };
  const std::int64_t frees_before = frees();
  if (const auto release = release_tensors.load()) guard.unlocked(release);
  bool gained = frees() != frees_before;

  const std::size_t held = budget.held.current();
  gained |= collect(guard, true);
  gained |= take_back_spare_segments(guard);
  trim_to_initial_sizes(guard, shortage.failed);
  // An initial size is of no use to a resume or to any other pool, so it yields.
  const std::size_t bytes = shortage.request.bytes;
  const auto is_in_the_way = [&](const auto& member) {
    return members_.initial_bytes_of(*member) &&
           (!shortage.family || member->kind != kind_for(shortage.request, members_.needs()));
  };
  if (bytes <= budget.capacity && std::ranges::any_of(members_.all(), is_in_the_way))
    trim_device_to(excess(held, bytes + policy::usual_page));
  return gained || budget.held.current() < held;
}

}  // namespace rmm_ext
