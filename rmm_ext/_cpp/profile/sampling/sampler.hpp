#pragma once

#include "base/hash.hpp"
#include "base/units.hpp"

namespace rmm_ext {

// Chooses blocks by their bytes, so that the weights of any set of them add up to its bytes on
// average. A block of at least the interval stands for itself. The rest are laid end to end, and
// each interval of that row has one point at a random place: a block stands for an interval for
// each point that it covers. Fixed places could fall in step with a loop, and wholly random ones
// would bunch, and so err more.
class Sampler {
 public:
  // With 0, every block is chosen; with `unlimited`, none.
  void set_interval(std::size_t bytes) noexcept {
    interval_ = bytes;
    after_point_ = until_point_ = 0;
    if (bytes) place_next_point();
  }
  std::size_t interval() const noexcept { return interval_; }

  // The bytes that the block stands for; zero if it is not chosen.
  std::size_t weigh(std::size_t bytes) noexcept {
    if (bytes >= interval_) return bytes;
    if (bytes > until_point_) [[unlikely]]
      return pass_points(bytes);
    until_point_ -= bytes;
    return 0;
  }

 private:
  [[gnu::noinline]] std::size_t pass_points(std::size_t bytes) noexcept {
    std::size_t weight = 0;
    for (; bytes > until_point_; place_next_point()) weight += interval_;
    until_point_ -= bytes;
    return interval_ == unlimited ? 0 : weight;
  }

  void place_next_point() noexcept {
    if (interval_ == unlimited) {
      until_point_ = unlimited;
      return;
    }
    ++points_;
    const std::size_t offset = mix(mix(mix(0, points_), points_), 0) % interval_;
    until_point_ += after_point_ + offset;
    after_point_ = interval_ - offset;
  }

  std::size_t interval_ = unlimited, until_point_ = unlimited;
  std::size_t after_point_ = 0;  // what is left of the next point's interval
  std::uint64_t points_ = 0;     // their places are its hashes, so that a run can be repeated
};

}  // namespace rmm_ext
