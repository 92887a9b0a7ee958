#include "device/device.hpp"

namespace rmm_ext {

void Device::post(Event event, std::size_t held_bytes) noexcept try {
  event.device = index;
  event.held_bytes = held_bytes;
  posted_.push_back(event);
  has_put_off_ = true;
} catch (const std::bad_alloc& error) {
  warn(error, "A memory event is missing from the history and the trace.");
}

void Device::destroy_unlocked(std::unique_ptr<DestroyedUnlocked> object) noexcept {
  object->next = std::move(doomed_);
  doomed_ = std::move(object);
  has_put_off_ = true;
}

void Device::call_unlocked(void (*chore)(int) noexcept) noexcept {
  chore_ = chore;
  has_put_off_ = true;
}

void Device::unlock_and_catch_up() noexcept {
  has_put_off_ = false;
  std::unique_ptr<DestroyedUnlocked> doomed = std::move(doomed_);
  const auto chore = std::exchange(chore_, nullptr);
  const bool has_events = !posted_.empty();
  lock_.unlock();
  if (has_events) {
    // Another thread may deliver ours. Either way they have been heard when we go on.
    std::lock_guard in_order(delivery_);
    {
      std::lock_guard guard(lock_);
      delivering_.swap(posted_);
    }
    for (const Event& event : delivering_) announce(event);
    delivering_.clear();
  }
  while (doomed) doomed = std::move(doomed->next);
  if (chore) chore(index);
}

}  // namespace rmm_ext
