// Stream capture: which streams are in one, and what may not be called meanwhile.
#pragma once

#include "model/contexts.hpp"

namespace simcuda {

inline void merge(NodeCounts& into, const NodeCounts& from) {
  for (auto [stream, count] : from) into[stream] = std::max(into[stream], count);
}

// What the stream's next node will depend on: the last of each branch that no other follows.
inline std::vector<CUgraphNode> last_nodes(const Stream& stream) {
  auto& nodes = stream.capture->nodes;
  std::vector<CUgraphNode> last;
  for (const auto& place : stream.captured) {
    const bool is_followed = std::ranges::any_of(stream.captured, [&](const auto& other) {
      const NodeCounts& behind = nodes.at(other).behind;
      const auto found = behind.find(place.first);
      return other != place && found != behind.end() && *found == place;
    });
    if (!is_followed) last.push_back(reinterpret_cast<CUgraphNode>(&nodes.at(place)));
  }
  return last;
}

// A forbidden call also ruins the captures that it conflicts with.
template <class Conflicts>
void require_no_capture(Conflicts conflicts, CUresult status, const char* rule) {
  bool found = false;
  for (auto& capture : machine->captures) {
    if (conflicts(*capture)) found = capture->invalidated = true;
  }
  require(!found, status, rule);
}

// For the calls that cuThreadExchangeStreamCaptureMode's documentation calls potentially unsafe.
inline void require_capture_mode_allows() {
  Thread& thread = this_thread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  require_no_capture(
      [&](const Capture& capture) {
        if (capture.thread == &thread) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
               thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
      },
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
      "the call is unsafe during a capture, and this thread's capture mode forbids it");
}

inline void require_not_capturing(const Stream& stream) {
  require_no_capture([&](const Capture& capture) { return &capture == stream.capture.get(); },
                     CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
}

inline void require_not_capturing(const Device& device) {
  require_no_capture(
      [&](const Capture& capture) {
        return std::ranges::any_of(capture.streams, [&](auto* s) { return s->device == &device; });
      },
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the context is being captured");
}

inline bool blocks(const Capture& capture, const Stream& stream) {
  return &stream == stream.device->legacy_stream.get() &&
         std::ranges::any_of(capture.streams,
                             [&](auto* s) { return s->blocking && s->device == stream.device; });
}

inline void require_usable(const Stream& stream) {
  require_no_capture([&](const Capture& capture) { return blocks(capture, stream); },
                     CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                     "the legacy stream is used while a blocking stream is being captured");
  if (stream.capture && stream.capture->invalidated) refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

inline void join(Stream& stream, const std::shared_ptr<Capture>& capture) {
  stream.capture = capture;
  capture->streams.push_back(&stream);
}

inline void begin_capture(Stream& stream, CUstreamCaptureMode mode) {
  require(&stream != stream.device->legacy_stream.get(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "the legacy stream cannot be captured");
  require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already being captured");
  Graph* graph = *machine->graphs.insert(new Graph).first;
  machine->captures.emplace_back(
      new Capture{++machine->last_id, mode, &this_thread(), &stream, graph});
  ++machine->capture_count;
  join(stream, machine->captures.back());
}

inline void destroy(Graph* graph) {
  machine->graphs.erase(graph);
  delete graph;
}

inline void close(std::shared_ptr<Capture> capture, bool keep_graph) {
  for (Stream* member : capture->streams) {
    member->capture.reset();
    member->captured.clear();
  }
  capture->ended = true;
  std::erase(machine->captures, capture);
  --machine->capture_count;
  if (!keep_graph) destroy(capture->graph);
}

inline Graph* end_capture(Stream& stream) {
  auto capture = stream.capture;
  require(bool(capture), CUDA_ERROR_ILLEGAL_STATE, "the stream is not being captured");
  require(capture->origin == &stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
          "the capture began on another stream");
  bool right_thread =
      capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == &this_thread();
  bool joined = stream.captured == capture->captured;
  close(capture, right_thread && joined && !capture->invalidated);
  require(right_thread, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
          "the capture began on another thread");
  if (capture->invalidated) refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream has not been joined");
  return capture->graph;
}

inline CUstreamCaptureStatus capture_status(const Stream& stream) {
  if (!machine->capture_count) return CU_STREAM_CAPTURE_STATUS_NONE;
  std::lock_guard guard{machine->lock};
  for (const auto& capture : machine->captures) {
    if (blocks(*capture, stream)) refuse(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  if (!stream.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

inline Graph& graph_of(void* handle) {
  require(machine->graphs.contains(static_cast<Graph*>(handle)), "the handle is not a live graph");
  return *static_cast<Graph*>(handle);
}

}  // namespace simcuda
