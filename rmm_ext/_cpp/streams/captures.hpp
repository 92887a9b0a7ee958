#pragma once

#include <cuda.h>

#include <compare>
#include <cstdint>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "base/lifetime.hpp"

namespace rmm_ext {

// Names the private pool of a graph or a MemPool. Zero is none.
struct PoolId {
  std::uint64_t first = 0, second = 0;

  explicit operator bool() const noexcept { return first || second; }
  auto operator<=>(const PoolId&) const = default;
};

// Gives a destination to the requests on the streams that it accepts.
struct Route : DestroyedUnlocked {
  Route(PoolId destination, std::function<bool(CUstream)> accepts)
      : destination(destination), accepts(std::move(accepts)) {}

  const PoolId destination;
  const std::function<bool(CUstream)> accepts;
};

// The newest route that accepts the stream wins.
PoolId destination_of(CUstream stream, const auto& routes) {
  for (auto route = routes.rbegin(); route != routes.rend(); ++route)
    if ((*route)->accepts(stream)) return (*route)->destination;
  return {};
}

// The graph captures on a device that we have been told of. A fence, a wait or an unmap would
// invalidate them. They open and close under the device's lock, so its holder may trust `any`.
class Captures {
 public:
  bool any() const noexcept { return !open_.empty(); }

  // The route names the graph's pool, and must outlive the capture.
  void open(const Route& route) {
    std::lock_guard guard(opening_);
    open_.push_back(&route);
  }
  void close(const Route& route) noexcept {
    std::lock_guard guard(opening_);
    std::erase(open_, &route);
  }
  PoolId graph_of(CUstream stream) const { return destination_of(stream, open_); }

  // For those without the device's lock: false if a capture is open, else keeps any from opening.
  std::shared_lock<std::shared_mutex> exclude() {
    std::shared_lock lock(opening_);
    if (any()) lock.unlock();
    return lock;
  }

  // Whoever begins a capture takes this before the device's lock. So long work can hold it to keep
  // captures out, and still let other threads allocate.
  std::mutex gate;

 private:
  std::shared_mutex opening_;
  std::vector<const Route*> open_;
};

}  // namespace rmm_ext
