#include "pools/overflow.hpp"

namespace rmm_ext {
namespace {

struct Announcement : DestroyedUnlocked {
  ~Announcement() override {
    if (phase == Phase::running) overflow_hooks.announce(device, requested, on_host, most);
  }

  int device;
  std::size_t requested, on_host, most;
};

}  // namespace

OverflowHooks overflow_hooks{};

Spill Overflow::spill(Device::Guard& guard, std::size_t bytes) {
  static thread_local bool is_spilling = false;  // a callback may allocate
  if (!overflow_hooks.spill || phase != Phase::running || is_spilling) return Spill::nothing;
  is_spilling = true;
  const ScopeExit done{[] { is_spilling = false; }};
  return guard.unlocked([&] { return overflow_hooks.spill(members_.device.index, bytes); });
}

void Overflow::begin() {
  active_ = owes_initial_size_ = true;
  for (const auto& member : members_.all()) member->trim();
}

void Overflow::announce(const Request& request, const Family& family) noexcept try {
  active_ = true;  // another thread may have found it over, while the lock was released
  if (announced_ || !members_.budget.host_bytes || !overflow_hooks.announce) return;
  auto announcement = std::make_unique<Announcement>();
  announcement->device = members_.device.index;
  announcement->requested = request.bytes;
  announcement->on_host = members_.budget.host_bytes;
  announcement->most = family.options.overflow_bytes;
  members_.device.destroy_unlocked(std::move(announcement));
  announced_ = true;
} catch (const std::bad_alloc&) {  // the next request is reported instead
}

[[gnu::noinline]] void Overflow::shrink(CUstream stream) noexcept try {
  bool is_over = !members_.device.captures.any();
  for (const auto& member : members_.all()) {
    if (member->kind.overflows && member->is_running()) member->pool.trim_without_waiting(stream);
    // What a pause has given up is for someone else.
    is_over &= member->is_running() && !(member->kind.overflows && member->held_bytes());
  }
  if (!is_over) return;
  active_ = false;
  if (!std::exchange(owes_initial_size_, false)) return;
  for (const auto& family : members_.families()) members_.add_initial_pages(*family);
} catch (const OutOfMemory&) {  // the pool grows as needed
} catch (const std::exception& error) {
  warn(error, "Idle pages of host memory are not given back yet.");
}

}  // namespace rmm_ext
