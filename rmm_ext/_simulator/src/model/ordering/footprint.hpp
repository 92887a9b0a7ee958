// The bytes of a strided tensor, and whether two such sets meet.
#pragma once

#include <algorithm>
#include <compare>
#include <span>
#include <vector>

namespace simcuda {

struct Axis {
  long count, stride;  // a stride is in bytes, and positive
  auto operator<=>(const Axis&) const = default;
};

// A run of `run` bytes at `start`, repeated along each axis. The widest stride comes first.
struct Footprint {
  long start, run;
  std::span<const Axis> axes{};

  long end() const {
    long last = start;
    for (auto [count, stride] : axes) last += (count - 1) * stride;
    return last + run;
  }

  Footprint slice(long index) const {
    return {start + index * axes[0].stride, run, axes.subspan(1)};
  }

  long widest_stride() const { return axes.empty() ? 0 : axes[0].stride; }
};

// Whether a byte from `low` up to `high` is in both. Slices that interleave do not meet.
inline bool meet(const Footprint& a, const Footprint& b, long low, long high) {
  low = std::max({low, a.start, b.start});
  high = std::min({high, a.end(), b.end()});
  if (low >= high) return false;
  if (a.widest_stride() < b.widest_stride()) return meet(b, a, low, high);
  if (a.axes.empty()) return true;
  auto [count, stride] = a.axes[0];
  long first_end = a.slice(0).end();
  long index = low < first_end ? 0 : (low - first_end) / stride + 1;
  for (; index < count && a.start + index * stride < high; ++index) {
    if (meet(a.slice(index), b, low, high)) return true;
  }
  return false;
}

}  // namespace simcuda
