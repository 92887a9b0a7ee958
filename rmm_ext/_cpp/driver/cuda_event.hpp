// A point in the GPU's work that the host or a stream can wait for.
#pragma once

#include <utility>

#include "driver/context.hpp"

namespace rmm_ext {

// Owns an event, which goes back to a per-device cache: creating events is slow.
class CudaEvent {
 public:
  static CudaEvent after_stream(int device, CUstream stream);
  // After everything queued on the device. It invalidates any graph capture there.
  static CudaEvent after_device(int device);

  CudaEvent() = default;  // after nothing, so it has been reached
  CudaEvent(CudaEvent&& other) noexcept
      : device_(other.device_), event_(std::exchange(other.event_, nullptr)) {}
  CudaEvent& operator=(CudaEvent&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(event_, other.event_);
    return *this;
  }
  ~CudaEvent();

  bool reached() const;
  void block_host() const;
  void block_stream(CUstream stream) const;  // a stream of the same device

 private:
  explicit CudaEvent(int device);

  int device_ = -1;
  CUevent event_ = nullptr;
};

}  // namespace rmm_ext
