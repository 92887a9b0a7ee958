// Giving a GPU's memory to the driver and taking it back. These take the device's lock, and act on
// the pools of one region or, given none, on all. One that throws leaves every pool paused or not
// as it was, with its contents; idle pages, and host memory kept for reuse, may have gone back.
#pragma once

#include <cstddef>

#include "device/region.hpp"

namespace rmm_ext {

// Returns the bytes that went back to the driver. Throws OutOfMemory if the host has no room.
// If NCCL registers graphs' memory, it refuses to take any of that.
std::size_t pause(int device, const Region* region, bool keep, bool graphs_are_registered = false);

// Throws if a pause that keeps nothing would be refused now.
void check_pause(int device, const Region* region, bool graphs_are_registered);

// What becomes of the host's copy after a resume.
enum class CopyFate {
  reused,    // its memory serves the next pause, unless the container is short of memory
  retained,  // it stays, and can be read
  freed,
};
// Returns whether anything was paused. Throws OutOfMemory if the device has no room.
bool resume(int device, const Region* region, CopyFate fate = CopyFate::reused);

}  // namespace rmm_ext
