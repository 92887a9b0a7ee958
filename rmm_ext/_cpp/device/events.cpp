#include "device/events.hpp"

#include <algorithm>
#include <mutex>

#include "base/errors.hpp"

namespace rmm_ext {
namespace {

std::mutex changing_listeners;
std::atomic<Listener> listeners[4];

}  // namespace

void add_listener(Listener listener) {
  std::lock_guard guard(changing_listeners);
  if (std::count(std::begin(listeners), std::end(listeners), listener)) return;
  invariant(listener_count < std::ssize(listeners), "there is a slot for every listener");
  *std::find(std::begin(listeners), std::end(listeners), nullptr) = listener;
  ++listener_count;
}

void remove_listener(Listener listener) {
  std::lock_guard guard(changing_listeners);
  for (auto& slot : listeners)
    if (slot == listener) {
      slot = nullptr;
      --listener_count;
    }
}

void announce(const Event& event) noexcept {
  for (auto& slot : listeners)
    if (Listener listener = slot.load(std::memory_order_acquire)) listener(event);
}

}  // namespace rmm_ext
