// Devices and their primary contexts. Only primary_context, ScopedContext and free_memory open one.
#pragma once

#include <bitset>
#include <cstddef>
#include <string>

#include "driver/driver.hpp"

namespace rmm_ext {

inline constexpr int max_devices = 128;
using DeviceSet = std::bitset<max_devices>;

int driver_version();
int device_count();
void require_device(int device);  // throws std::invalid_argument unless it exists
int current_device();             // of this thread's context; -1 without one
bool has_context(int device);
int device_attribute(int device, CUdevice_attribute attribute);  // 0 if the driver predates it
bool supports_virtual_memory(int device);
bool can_access_peer(int accessor, int owner);
std::string device_name(int device);
std::string device_uuid(int device);  // its 16 raw bytes
std::size_t total_memory(int device);
std::size_t free_memory(int device);
std::size_t obtainable_memory(int device);  // a request for more is sure to fail

CUcontext primary_context(int device);
void push_context(int device);
void pop_context();

// Unlike cudaSetDevice, going back opens no context on the device that was current before.
class ScopedContext {
 public:
  explicit ScopedContext(int device) : ScopedContext(primary_context(device)) {}
  explicit ScopedContext(CUcontext wanted);
  ~ScopedContext();
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;

 private:
  bool pushed_ = false;
};

// Also lets this thread make the calls that a graph capture on any thread would otherwise forbid.
class DriverScope {
 public:
  explicit DriverScope(int device) : context_(device) {
    driver().exchange_capture_mode.checked(-1, &mode_);
  }
  ~DriverScope() { driver().exchange_capture_mode(&mode_); }

 private:
  ScopedContext context_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

inline bool is_default_stream(CUstream stream) noexcept {
  return stream == nullptr || stream == CU_STREAM_LEGACY;
}

}  // namespace rmm_ext
