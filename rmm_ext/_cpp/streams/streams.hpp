#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "driver/cuda_event.hpp"

namespace rmm_ext {

using StreamId = unsigned long long;  // handles are reused, and ids are not

// What is known of a device's streams, and what the driver can be asked about them. Thread-safe.
// A permanent stream is one that is never destroyed, so its handle may be used at any time.
class Streams {
 public:
  explicit Streams(int device) : device_(device) {}
  virtual ~Streams() = default;

  // Also true of the default stream while a blocking stream is being captured.
  virtual bool is_capturing(CUstream stream);
  bool any_capturing();  // of the permanent streams
  virtual StreamId id_of(CUstream stream);
  // Whether work on the default stream waits for this one's.
  virtual bool is_blocking(CUstream stream);

  // These give nothing if they would invalidate a capture, whoever has begun it.
  std::optional<CudaEvent> record(CUstream stream);
  virtual std::optional<std::vector<CudaEvent>> record_permanent();
  // After all the device's work. It invalidates any capture. Nothing on a driver before CUDA 12.5.
  virtual std::optional<CudaEvent> record_device();
  virtual void synchronize();

  // Of a stream that is being captured: the capture's id, and a token that expires once the graph
  // and all that was instantiated from it have been destroyed and have finished.
  std::uint64_t capture_of(CUstream stream);
  std::weak_ptr<void> watch_graph_of(CUstream stream);

  void declare_permanent(CUstream stream);
  bool is_permanent(CUstream stream);

 private:
  const int device_;
  std::mutex lock_;
  std::vector<CUstream> permanent_{nullptr};
};

}  // namespace rmm_ext
