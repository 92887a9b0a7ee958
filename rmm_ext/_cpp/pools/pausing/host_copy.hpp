#pragma once

#include <vector>

#include "base/units.hpp"

namespace rmm_ext {

// The contents of a device's ranges, in pinned host memory. Copies are queued on the legacy stream,
// and none may start while a graph is being captured.
class HostCopy {
 public:
  HostCopy(int device, std::vector<Range> ranges);  // in address order; throws OutOfMemory
  HostCopy(const HostCopy&) = delete;
  ~HostCopy();

  void start_saving();
  void start_restoring(Range part);  // which lies within one of the ranges
  void wait();

 private:
  const int device_;
  const std::vector<Range> ranges_;
  std::vector<std::size_t> offsets_;
  char* memory_ = nullptr;
  bool in_flight_ = false;
};

}  // namespace rmm_ext
