// The latest figures of each device. They are kept, since a job can hang with a device's lock held,
// as when it empties the cache behind a collective that never ends.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pools/pools.hpp"

namespace rmm_ext::top {

using Clock = std::chrono::steady_clock;

class Readings {
 public:
  static constexpr std::chrono::seconds period{1};

  Readings();  // asks the driver for the GPUs' UUIDs; nothing else here calls it

  void tick();  // once a period
  // Before an answer. False if a device's lock stays taken, so that it keeps its old figures.
  bool refresh();
  std::vector<int> devices() const;
  std::string json(long rank) const;

 private:
  struct Low {
    Clock::time_point time;
    std::size_t bytes;  // the least that was live since the tick before
  };
  struct Reading {
    std::string figures;  // members of a JSON object
    Clock::time_point time, next_due;
    std::deque<Low> lows;
    bool is_stale = false;
  };

  static void read(Pools& pools, Reading& reading);
  static std::optional<double> growth_per_second(const std::deque<Low>& lows);
  void visit(Clock::duration patience, auto visitor);

  std::vector<std::string> uuids_;
  std::map<int, Reading> readings_;
};

}  // namespace rmm_ext::top
