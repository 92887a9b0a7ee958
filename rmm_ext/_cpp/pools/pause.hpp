// Giving a GPU's memory to the driver and taking it back. These take the device's lock, and act on
// the pools of one region or, given none, on all. One that throws leaves every pool paused or not
// as it was, with its contents; idle pages may have gone back.
#pragma once

#include <cstddef>

#include "device/region.hpp"

namespace rmm_ext {

// Returns the bytes that went back to the driver. Throws OutOfMemory if the host has no room.
// If NCCL registers graphs' memory, it refuses to take any of that.
std::size_t pause(int device, const Region* region, bool keep, bool graphs_are_registered = false);
// Returns whether anything was paused. Throws OutOfMemory if the device has no room.
bool resume(int device, const Region* region);

}  // namespace rmm_ext
