#include "pools/pausing/host_copy.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "driver/context.hpp"

namespace rmm_ext {

HostCopy::HostCopy(int device, std::vector<Range> ranges)
    : device_(device), ranges_(std::move(ranges)) {
  std::size_t bytes = 0;
  for (const Range& range : ranges_) offsets_.push_back(std::exchange(bytes, bytes + range.bytes));
  const DriverScope scope(device_);
  void* memory = nullptr;
  if (driver().host_allocate.fails_with(CUDA_ERROR_OUT_OF_MEMORY, device_, &memory, bytes, 0u))
    throw OutOfMemory("rmm_ext cannot pause on GPU " + std::to_string(device_) +
                      ": the host has no room to pin a copy of " + format_bytes(bytes) +
                      ". Free host memory, or pass keep=False if the contents can be lost.");
  memory_ = static_cast<char*>(memory);
}

HostCopy::~HostCopy() {
  try {
    wait();
    const DriverScope scope(device_);
    driver().host_free.checked(device_, memory_);
  } catch (const std::exception& error) {
    warn(error, "A copy of paused memory stays on the host until the process ends.");
  }
}

void HostCopy::start_saving() {
  const DriverScope scope(device_);
  in_flight_ = true;
  for (auto offset = offsets_.begin(); const Range& range : ranges_)
    driver().copy_to_host.checked(device_, memory_ + *offset++, range.address, range.bytes,
                                  nullptr);
}

void HostCopy::start_restoring(Range part) {
  const auto range = std::ranges::upper_bound(ranges_, part.address, {}, &Range::end);
  const char* saved = memory_ + offsets_[range - ranges_.begin()] + (part.address - range->address);
  const DriverScope scope(device_);
  in_flight_ = true;
  driver().copy_to_device.checked(device_, part.address, saved, part.bytes, nullptr);
}

void HostCopy::wait() {
  if (!in_flight_) return;
  const DriverScope scope(device_);
  driver().context_synchronize.checked(device_);
  in_flight_ = false;
}

}  // namespace rmm_ext
