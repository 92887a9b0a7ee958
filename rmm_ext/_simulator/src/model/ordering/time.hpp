// Modelled time: the host's time line, and the listener that benchmarks record a program with.
// The streams' time lines are in their clocks; see order.hpp.
#pragma once

#include <pthread.h>

#include <cmath>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "prices.hpp"  // written by the build, from price_list.py
#include "simcuda.h"

namespace simcuda {

using Nanoseconds = long;  // whole, so that a sum does not depend on the order of its terms

// Guarded by the machine's lock. All threads share the one time line.
inline bool keeps_time = false;
inline Nanoseconds host_time = 0;
inline simcuda_listener listener = nullptr;

inline Nanoseconds modelled(double seconds) { return keeps_time ? std::lround(seconds * 1e9) : 0; }

inline void spend(double seconds) { host_time += modelled(seconds); }

// gloo's threads stand for a library that works on the GPU. Their waits must not delay the host,
// nor their work depend on when the system ran them, so for them the host's time is always zero.
class OutsideTimeIfGloo {
 public:
  explicit OutsideTimeIfGloo(bool locked) {
    if (locked && keeps_time && is_gloo()) saved_ = std::exchange(host_time, 0);
  }
  ~OutsideTimeIfGloo() {
    if (saved_) host_time = *saved_;
  }

 private:
  static bool is_gloo() {
    static thread_local const bool named_so = [] {
      char name[16] = "";
      pthread_getname_np(pthread_self(), name, sizeof name);
      return std::string_view{name}.starts_with("pt_gloo");
    }();
    return named_so;
  }

  std::optional<Nanoseconds> saved_;
};

// On the line through the two nearest points.
inline double by_size(size_t bytes, std::span<const price::Point> points) {
  while (points.size() > 2 && points[1].bytes < bytes) points = points.subspan(1);
  const auto [low, high] = std::pair(points[0], points[1]);
  return std::lerp(low.seconds, high.seconds, (bytes - low.bytes) / (high.bytes - low.bytes));
}

inline void announce(const simcuda_deed& deed) {
  if (listener) listener(&deed);
}

}  // namespace simcuda
