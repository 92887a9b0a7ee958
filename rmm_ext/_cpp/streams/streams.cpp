#include "streams/streams.hpp"

#include <algorithm>

#include "base/lifetime.hpp"

namespace rmm_ext {

bool Streams::is_capturing(CUstream stream) {
  ScopedContext context(device_);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  return driver().stream_capturing.fails_with(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, device_, stream,
                                              &capture) ||
         capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool Streams::any_capturing() {
  std::lock_guard guard(lock_);
  return std::ranges::any_of(permanent_, [&](CUstream stream) { return is_capturing(stream); });
}

StreamId Streams::id_of(CUstream stream) {
  DriverScope scope(device_);
  StreamId id = 0;
  driver().stream_id.checked(device_, stream, &id);
  return id;
}

bool Streams::is_blocking(CUstream stream) {
  if (stream == CU_STREAM_PER_THREAD) return true;
  DriverScope scope(device_);
  unsigned flags = 0;
  driver().stream_flags.checked(device_, stream, &flags);
  return !(flags & CU_STREAM_NON_BLOCKING);
}

std::optional<CudaEvent> Streams::record(CUstream stream) {
  DriverScope scope(device_);
  if (is_capturing(stream)) return std::nullopt;
  CudaEvent event = CudaEvent::after_stream(device_, stream);
  // An event that a new capture has just taken in does no harm unless it is queried.
  if (is_capturing(stream)) return std::nullopt;
  return event;
}

std::optional<std::vector<CudaEvent>> Streams::record_permanent() {
  std::lock_guard guard(lock_);
  std::vector<CudaEvent> events;
  for (const CUstream stream : permanent_) {
    std::optional<CudaEvent> event = record(stream);
    if (!event) return std::nullopt;
    events.push_back(std::move(*event));
  }
  return events;
}

std::optional<CudaEvent> Streams::record_device() {
  if (!driver().context_record_event) return std::nullopt;
  return CudaEvent::after_device(device_);
}

void Streams::synchronize() {
  DriverScope scope(device_);
  driver().context_synchronize.checked(device_);
}

std::uint64_t Streams::capture_of(CUstream stream) {
  ScopedContext context(device_);
  CUstreamCaptureStatus status;
  cuuint64_t id = 0;
  driver().stream_capture_graph.checked(device_, stream, &status, &id, nullptr, nullptr, nullptr);
  return id;
}

std::weak_ptr<void> Streams::watch_graph_of(CUstream stream) {
  using Token = std::shared_ptr<void>;
  DriverScope scope(device_);
  CUstreamCaptureStatus status;
  CUgraph graph = nullptr;
  driver().stream_capture_graph.checked(device_, stream, &status, nullptr, &graph, nullptr,
                                        nullptr);
  auto token = std::make_unique<Token>(std::make_shared<char>());
  const std::weak_ptr<void> watch = *token;
  CUuserObject object = nullptr;
  driver().user_object_create.checked(
      device_, &object, token.get(), +[](void* owned) { delete static_cast<Token*>(owned); }, 1u,
      unsigned{CU_USER_OBJECT_NO_DESTRUCTOR_SYNC});
  token.release();
  const ScopeExit release{[&] { driver().user_object_release(object, 1u); }};
  driver().graph_retain_user_object.checked(device_, graph, object, 1u, 0u);
  return watch;
}

void Streams::declare_permanent(CUstream stream) {
  // That handle names another stream in each thread.
  if (stream == CU_STREAM_PER_THREAD || is_default_stream(stream)) return;
  std::lock_guard guard(lock_);
  if (!std::ranges::count(permanent_, stream)) permanent_.push_back(stream);
}

bool Streams::is_permanent(CUstream stream) {
  std::lock_guard guard(lock_);
  return is_default_stream(stream) || std::ranges::count(permanent_, stream);
}

}  // namespace rmm_ext
