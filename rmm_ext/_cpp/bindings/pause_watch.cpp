#include "bindings/pause_watch.hpp"

#include <mutex>

#include "bindings/api.h"
#include "device/region_scope.hpp"
#include "pool/pools.hpp"

namespace rmm_ext {
namespace {

std::mutex noting_pauses;  // taken after a device's lock
DeviceSet devices_with_pauses;
void (*pause_listener)(bool) noexcept = nullptr;

}  // namespace

void note_pauses(int device) {
  Pools& pools = Pools::of(device);
  Device::Guard guard(Device::of(device));
  const std::lock_guard noting(noting_pauses);
  devices_with_pauses.set(device, std::ranges::any_of(pools.all(), &Pool::paused));
  if (pause_listener) pause_listener(devices_with_pauses.any());
}

}  // namespace rmm_ext

void rmm_ext_watch_regions(void (*any_open)(bool) noexcept, void (*any_paused)(bool) noexcept) {
  using namespace rmm_ext;
  RegionScope::set_listener(any_open);
  const std::lock_guard noting(noting_pauses);
  pause_listener = any_paused;
  pause_listener(devices_with_pauses.any());
}

void rmm_ext_refuse_if_paused(int device, const void* ptr) {
  using namespace rmm_ext;
  const Pools* const pools = Pools::if_made(device);
  if (!pools || in_forked_child()) return;
  Device::Guard guard(Device::of(device));
  const Pool* const pool = pools->containing(ptr);
  if (pool && pool->paused()) pool->throw_paused("use a tensor");
}
