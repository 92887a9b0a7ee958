// A device's counts of bytes, and what may still be taken. The device's lock guards them.
#pragma once

#include <map>

#include "base/errors.hpp"
#include "base/stat.hpp"
#include "device/device.hpp"

namespace rmm_ext {

struct Level {
  std::size_t bytes = 0, peak = 0, low = 0;

  void add(std::size_t more) noexcept { peak = std::max(peak, bytes += more); }
  void remove(std::size_t less) noexcept { low = std::min(low, bytes -= less); }
  std::size_t restart_low() noexcept { return std::exchange(low, bytes); }  // returns the old one
};

// The part of a device that one of our resources has, with all its pools. The peaks are those that
// users see and can restart; the policy does not read them.
struct Share {
  std::size_t maximum_bytes = unlimited, maximum_host_bytes = 0;
  Level live, held;
};

// What torch.cuda.memory_stats() reports of PyTorch's blocks, from whatever source. A block is
// active until its recorded streams are done. Paused blocks are left out.
struct TorchStatistics {
  Stat allocations, allocated_bytes, active, active_bytes, requested_bytes;
  std::map<PoolId, Stat> held_by_private_pool;
  std::int64_t retries = 0, failures = 0;
};

class Budget {
 public:
  explicit Budget(Device& device) : capacity(total_memory(device.index)), device_(device) {}

  // The lower of the share's maximum and PyTorch's limit. Memory outside our pools has no share.
  struct Cap {
    std::size_t bytes;
    const char* setting;
  };
  Cap cap(const Share* share) const noexcept;
  std::size_t room(const Share* share) const noexcept {
    const std::size_t under_limit = excess(limit, held.current());
    return share ? std::min(under_limit, excess(share->maximum_bytes, share->held.bytes))
                 : under_limit;
  }
  std::size_t room_on_host(const Share& share) const noexcept {
    return excess(share.maximum_host_bytes, host_bytes);
  }
  // Over a resource whose idle memory we cannot see, the limit can bound only what PyTorch takes.
  std::size_t room_for_torch() const noexcept {
    return excess(limit, excess(torch_bytes, host_bytes));
  }
  // Says what was in the way of a request.
  OutOfMemory refusal(std::size_t bytes, const Share* share) const;

  void hold(Share* share, Size size, std::size_t bytes) noexcept;
  void release(Share* share, Size size, std::size_t bytes) noexcept;

  // What PyTorch has or can have: the held bytes that other libraries are not using. It is worked
  // out when it is read and before it falls, which catches every peak.
  const Stat& reserved() noexcept;
  void reset(void (Stat::*part)()) noexcept;

  void post(const Event& event) noexcept {
    if (anyone_listens()) [[unlikely]]
      device_.post(event, held.current());
  }

  const std::size_t capacity;
  std::size_t limit = unlimited;  // PyTorch's memory fraction, which bounds `held`
  // The pages of our pools on the GPU, plus what PyTorch has from any other resource or allocator.
  Stat segments, held;
  std::size_t host_bytes = 0;  // of our pages in the host's memory, which are not held

  // Live bytes that are not paused.
  std::size_t torch_bytes = 0;    // whole segments of private pools included
  std::size_t other_bytes = 0;    // of other libraries in our pools
  std::size_t watched_bytes = 0;  // of other libraries in RMM's classic pool
  TorchStatistics torch;

 private:
  Device& device_;
  Stat reserved_;
};

}  // namespace rmm_ext
