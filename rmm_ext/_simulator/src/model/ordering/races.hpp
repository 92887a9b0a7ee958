// The accesses to one piece of physical memory that the host has not yet seen finish.
#pragma once

#include <ranges>
#include <set>
#include <tuple>

#include "model/ordering/footprint.hpp"
#include "model/ordering/order.hpp"

namespace simcuda {

struct Touch {
  long start, run;  // from the start of the physical memory, which the tensor may precede
  std::vector<Axis> axes;
  bool writes;
  const char* name;
  unsigned long long stream;
  long work;

  Footprint footprint() const { return {start, run, axes}; }
};

class Touches {
 public:
  // An earlier access that races with this one, which comes after `clock`; or null.
  const Touch* conflict(const Touch& touch, const Clock& clock, long bytes) const {
    for (const Trail& trail : trails_) {
      for (const Touch& earlier : trail.touches | std::views::reverse) {
        if (clock.covers(*trail.timeline, earlier.work)) break;
        if (!touch.writes && !earlier.writes) continue;
        if (meet(touch.footprint(), earlier.footprint(), 0, bytes)) return &earlier;
      }
    }
    return nullptr;
  }

  void add(Touch touch, const std::shared_ptr<Timeline>& timeline) {
    std::erase_if(trails_, [](const Trail& trail) {
      return trail.timeline->finished >= trail.touches.back().work;
    });
    auto trail = std::ranges::find(trails_, timeline, &Trail::timeline);
    if (trail == trails_.end()) trail = trails_.insert(trail, {timeline});
    if (trail->touches.size() >= trail->thin_at) thin(*trail);
    trail->touches.push_back(std::move(touch));
  }

 private:
  struct Trail {
    std::shared_ptr<Timeline> timeline;
    std::vector<Touch> touches{};  // in the order of their work
    size_t thin_at = 64;
  };

  // A program need never wait, so the last of equal accesses has to stand for them all.
  static void thin(Trail& trail) {
    std::set<std::tuple<long, long, std::vector<Axis>, bool>> seen;
    std::vector<Touch> kept;
    for (Touch& touch : trail.touches | std::views::reverse) {
      if (trail.timeline->finished >= touch.work) break;
      if (seen.emplace(touch.start, touch.run, touch.axes, touch.writes).second) {
        kept.push_back(std::move(touch));
      }
    }
    std::ranges::reverse(kept);
    trail.thin_at = 2 * kept.size() + 64;
    trail.touches = std::move(kept);
  }

  std::vector<Trail> trails_;
};

}  // namespace simcuda
