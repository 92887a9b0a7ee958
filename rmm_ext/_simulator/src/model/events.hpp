// Events, and the order that they put between streams.
#pragma once

#include "model/streams.hpp"

namespace simcuda {

inline Event& event_of(CUevent handle) {
  auto* event = reinterpret_cast<Event*>(handle);
  require(machine->events.contains(event), CUDA_ERROR_INVALID_HANDLE,
          "the handle is not a live event");
  return *event;
}

inline CUevent create_event(unsigned flags) {
  require(!(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)),
          "unknown event flags");
  require(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING,
          "an interprocess event must have timing disabled");
  Event* event = *machine->events.insert(new Event{&current_context(), flags}).first;
  return reinterpret_cast<CUevent>(event);
}

inline void destroy(Event& event) {
  machine->events.erase(&event);
  delete &event;
}

inline void record(Event& event, const Clock& work) {
  event.clock = work;
  event.clock.end = std::max(work.end, host_time);
  event.record = ++machine->last_record;
  event.capture.reset();
  event.recorded = event.flags & CU_EVENT_DISABLE_TIMING ? std::chrono::steady_clock::time_point{}
                                                         : std::chrono::steady_clock::now();
}

inline void record(Event& event, Stream& stream, unsigned flags) {
  require(event.device == stream.device, CUDA_ERROR_INVALID_HANDLE,
          "the event and the stream belong to different devices");
  require_usable(stream);
  spend(price::event_record);
  if (!stream.capture) {
    record(event, settled_clock(stream));
    return announce({SIMCUDA_RECORD, stream.handle, event.record, 0, 0});
  }
  if (flags & CU_EVENT_RECORD_EXTERNAL) {
    enqueue(stream, [event = &event](Stream& target) {
      if (machine->events.contains(event)) record(*event, target.clock);
    });
    return;
  }
  event.capture = stream.capture;
  event.captured = stream.captured;
}

inline void record(Event& event, Device& device) {
  require(event.device == &device, CUDA_ERROR_INVALID_HANDLE,
          "the event belongs to another context");
  require_not_capturing(device);
  spend(price::event_record);
  record(event, device.all_work);
}

inline bool in_open_capture(const Event& event) { return event.capture && !event.capture->ended; }

inline void wait_in_capture(Stream& stream, const Event& event) {
  auto is_involved = [&](const Capture& capture) {
    return &capture == stream.capture.get() || &capture == event.capture.get();
  };
  if (!in_open_capture(event)) {
    if (!event.recorded && !event.capture) return;
    return require_no_capture(is_involved, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                              "a captured stream waits on an event from outside the capture");
  }
  if (&stream == stream.device->legacy_stream.get()) {
    require_no_capture(is_involved, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                       "the legacy stream waits on a captured event");
  }
  if (!stream.capture) join(stream, event.capture);
  if (stream.capture != event.capture) {
    require_no_capture(is_involved, CUDA_ERROR_STREAM_CAPTURE_MERGE,
                       "the wait would merge two captures");
  }
  merge(stream.captured, event.captured);
}

inline void wait(Stream& stream, const Event& event, unsigned flags) {
  require_usable(stream);
  spend(price::event_wait);
  if (flags & CU_EVENT_WAIT_EXTERNAL) {
    require(bool(stream.capture), CUDA_ERROR_ILLEGAL_STATE, "an external wait needs a capture");
    enqueue(stream);
  } else if (stream.capture || in_open_capture(event)) {
    wait_in_capture(stream, event);
  } else {
    settled_clock(stream).merge(event.clock);
    publish(stream);
    announce({SIMCUDA_WAIT, stream.handle, event.record, 0, 0});
  }
}

inline Clock& uncaptured_work(Event& event, CUresult status) {
  if (event.capture) event.capture->invalidated = true;
  require(!event.capture, status, "the event was last recorded in a capture");
  return event.clock;
}

inline void wait(Device& device, Event& event) {
  require_not_capturing(device);
  spend(price::event_wait);
  device.barrier.merge(uncaptured_work(event, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
  device.all_work.merge(event.clock);
}

inline Clock& observed_work(Event& event) {
  Clock& work = uncaptured_work(event, CUDA_ERROR_CAPTURED_EVENT);
  require_capture_mode_allows();
  return work;
}

inline void synchronize(Event& event) {
  wait_on_host(observed_work(event));
  announce({SIMCUDA_AWAIT_RECORD, nullptr, event.record, 0, 0});
}

// Modelled time, or without a clock the host's real time between the two records.
inline float elapsed_milliseconds(Event& start, Event& end) {
  for (Event* event : {&start, &end}) {
    if (!event->recorded || event->flags & CU_EVENT_DISABLE_TIMING) {
      refuse(CUDA_ERROR_INVALID_HANDLE);
    }
    if (CUresult status = progress(observed_work(*event))) refuse(status);
  }
  if (keeps_time) return (end.clock.end - start.clock.end) / 1e6;
  return std::chrono::duration<float, std::milli>{*end.recorded - *start.recorded}.count();
}

}  // namespace simcuda
