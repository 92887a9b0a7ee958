#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace rmm_ext {

// Half the cost of std::mutex when uncontended, since unlocking is a plain store. It is held for
// tens of nanoseconds, or else across driver calls: so waiters spin briefly and then sleep.
class Lock {
 public:
  void lock() noexcept {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      wait();
  }
  bool try_lock() noexcept { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait() noexcept {
    for (unsigned long attempt = 0;; ++attempt) {
      if (!held_.load(std::memory_order_relaxed) &&
          !held_.exchange(true, std::memory_order_acquire))
        return;
      if (attempt > 520) {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      } else if (attempt > 500) {
        std::this_thread::yield();
      }
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace rmm_ext
