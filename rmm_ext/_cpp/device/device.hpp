// What is true of a GPU, whoever allocates on it.
#pragma once

#include <mutex>
#include <utility>

#include "base/lock.hpp"
#include "device/events.hpp"
#include "streams/captures.hpp"
#include "streams/streams.hpp"

namespace rmm_ext {

// One T for each device, made at first use and never destroyed: frees can come at any time.
template <class T>
class PerDevice {
 public:
  // Opens no context. Throws std::invalid_argument unless the device exists.
  static T& of(int device) {
    refuse_if_forked();
    T* known = if_made(device);
    return known ? *known : make(device);
  }
  static T* if_made(int device) noexcept {
    return unsigned(device) < max_devices ? made_[device].load(std::memory_order_acquire) : nullptr;
  }

 private:
  [[gnu::noinline]] static T& make(int device) {
    require_device(device);
    auto made = std::make_unique<T>(device);
    T* first = nullptr;
    return made_[device].compare_exchange_strong(first, made.get()) ? *made.release() : *first;
  }

  static inline std::atomic<T*> made_[max_devices];
};

// One lock guards this, the device's pools and its ledger. No thread holds two devices' locks.
class Device : public PerDevice<Device> {
 public:
  // Holds the lock, and afterwards does what had to be put off under it.
  class Guard {
   public:
    explicit Guard(Device& device) noexcept : device_(device) { device_.lock_.lock(); }
    Guard(Device& device, std::adopt_lock_t) noexcept : device_(device) {}  // after `try_lock`
    Guard(const Guard&) = delete;
    ~Guard() { device_.unlock(); }

    auto unlocked(auto call) {
      device_.unlock();
      const ScopeExit relock{[&] { device_.lock_.lock(); }};
      return call();
    }

   private:
    Device& device_;
  };

  explicit Device(int index) : index(index), streams(index) {}

  bool try_lock() noexcept { return lock_.try_lock(); }

  // These take effect once the lock is released, in this order.
  void post(Event event, std::size_t held_bytes) noexcept;
  void destroy_unlocked(std::unique_ptr<DestroyedUnlocked> object) noexcept;
  void call_unlocked(void (*chore)(int device) noexcept) noexcept;

  const int index;
  Streams streams;
  Captures captures;
  DeviceSet accessors;  // the other devices that may reach the pools' pages

 private:
  void unlock() noexcept {
    if (has_put_off_) return unlock_and_catch_up();
    lock_.unlock();
  }
  [[gnu::cold]] void unlock_and_catch_up() noexcept;

  Lock lock_;
  bool has_put_off_ = false;
  std::unique_ptr<DestroyedUnlocked> doomed_;
  void (*chore_)(int) noexcept = nullptr;
  std::vector<Event> posted_;
  std::mutex delivery_;  // keeps events in order; taken before `lock_`
  std::vector<Event> delivering_;
};

}  // namespace rmm_ext
