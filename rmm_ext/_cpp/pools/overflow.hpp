// The last resort. A request that has failed in every other way is made again with `overflows` set,
// and then goes to a pool of its own, whose pages are the GPU's while it has any and then the
// host's. No other request can land there, so the GPU serves again as soon as it can.
#pragma once

#include "pools/members/members.hpp"

namespace rmm_ext {

enum class Spill { nothing, freed, failed };

// The Python side, which is called with no lock held.
struct OverflowHooks {
  Spill (*spill)(int device, std::size_t bytes);  // calls the failure callbacks of the resource
  void (*announce)(int device, std::size_t requested, std::size_t on_host, std::size_t most);
};
extern OverflowHooks overflow_hooks;

// Of one device. The caller holds its lock.
class Overflow {
 public:
  explicit Overflow(Members& members) : members_(members) {}

  Spill spill(Device::Guard& guard, std::size_t bytes);
  void begin();  // frees every page of the GPU that no block needs, the initial size's too
  // After a request has overflowed. The first to take host memory is reported, unlocked.
  void announce(const Request& request, const Family& family) noexcept;
  void announce_again() noexcept { announced_ = false; }

  void keep_initial_size_trimmed() noexcept { owes_initial_size_ = false; }

  bool is_active() const noexcept { return active_; }
  // Gives back its idle pages without waiting and, once it has none left, the initial size that it
  // took. `stream` is the caller's.
  void shrink(CUstream stream) noexcept;

 private:
  Members& members_;
  bool active_ = false, owes_initial_size_ = false, announced_ = false;
};

}  // namespace rmm_ext
