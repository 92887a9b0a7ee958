#include "bindings/pause_watch.hpp"

#include <mutex>

#include "bindings/api.h"
#include "pools/members/members.hpp"
#include "pools/regions/region_scope.hpp"

namespace rmm_ext {
namespace {

std::mutex noting_pauses;  // taken after a device's lock
DeviceSet devices_with_pauses;
void (*pause_listener)(bool) noexcept = nullptr;

}  // namespace

void note_pauses(int device) {
  Members& members = Members::of(device);
  Device::Guard guard(Device::of(device));
  const std::lock_guard noting(noting_pauses);
  devices_with_pauses.set(device, std::ranges::any_of(members.all(), &Member::is_paused));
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
  const Members* const members = Members::if_made(device);
  if (!members || in_forked_child()) return;
  Device::Guard guard(Device::of(device));
  const Member* const member = members->containing(ptr);
  if (member && member->is_paused()) members->throw_paused(member->kind.region, "use a tensor");
}
