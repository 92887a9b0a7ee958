// Streams, and the work queued on them.
#pragma once

#include "model/capture.hpp"

namespace simcuda {

inline bool is_default(CUstream handle) {
  return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

inline std::atomic<Stream*>& slot_of(CUstream handle) {
  size_t offset = uintptr_t(handle) - uintptr_t(machine->stream_slots.data());
  require(offset % sizeof(Stream*) == 0 && offset / sizeof(Stream*) < max_streams,
          CUDA_ERROR_INVALID_HANDLE, "the handle is not a stream");
  auto& slot = machine->stream_slots[offset / sizeof(Stream*)];
  require(slot, CUDA_ERROR_INVALID_HANDLE, "the stream has been destroyed");
  return slot;
}

inline Stream& stream_of(CUstream handle) {
  if (!is_default(handle)) return *slot_of(handle);
  Device& device = current_context();
  if (handle != CU_STREAM_PER_THREAD) return *device.legacy_stream;
  auto& stream = this_thread().default_streams[&device];
  if (!stream) {
    std::lock_guard guard{machine->lock};
    stream.reset(new Stream{&device, ++machine->last_id, true, 0, handle});
  }
  return *stream;
}

inline Stream& runtime_stream(CUstream handle) {
  if (is_default(handle)) runtime_context();
  return stream_of(handle);
}

inline CUstream create_stream(unsigned flags, int priority) {
  require(flags <= CU_STREAM_NON_BLOCKING, "unknown stream flags");
  if (machine->free_slots.empty()) {
    if (machine->used_slots == max_streams) refuse(CUDA_ERROR_OUT_OF_MEMORY);
    machine->free_slots.push_back(machine->used_slots++);
  }
  auto& slot = machine->stream_slots[machine->free_slots.back()];
  machine->free_slots.pop_back();
  auto handle = reinterpret_cast<CUstream>(&slot);
  slot = new Stream{&current_context(), ++machine->last_id, !flags, priority, handle};
  return handle;
}

// A stream that dies ruins its capture. Its queued work goes on.
inline void leave_capture(Stream& stream) {
  if (!stream.capture) return;
  stream.capture->invalidated = true;
  if (stream.capture->origin == &stream) return close(stream.capture, false);
  std::erase(stream.capture->streams, &stream);
}

inline void destroy_stream(CUstream handle) {
  auto& slot = slot_of(handle);
  leave_capture(*slot);
  delete slot.exchange(nullptr);
  machine->free_slots.push_back(&slot - machine->stream_slots.data());
}

// Not in the reference, but NVIDIA's own CCCL reports that the driver refuses this query.
inline const Stream& uncaptured(const Stream& stream) {
  if (machine->capture_count) {
    std::lock_guard guard{machine->lock};
    require_not_capturing(stream);
  }
  return stream;
}

// Adds to `clock` what new work on the stream waits for without being told to.
inline void add_implicit_waits(Clock& clock, const Stream& stream) {
  Device& device = *stream.device;
  clock.merge(device.barrier);
  if (stream.blocking) clock.merge(device.legacy_stream->clock);
  if (&stream == device.legacy_stream.get()) clock.merge(device.blocking_work);
}

inline Clock& settled_clock(Stream& stream) {
  add_implicit_waits(stream.clock, stream);
  return stream.clock;
}

inline void publish(const Stream& stream) {
  stream.device->all_work.merge(stream.clock);
  if (stream.blocking) stream.device->blocking_work.merge(stream.clock);
}

struct Cost {
  Nanoseconds host, gpu;
};

// Queues one piece of work, or adds it to the stream's capture. Returns its number.
inline long enqueue(Stream& stream, Operation operation, Cost cost) {
  require_usable(stream);
  long work = ++machine->last_work;
  host_time += cost.host;
  if (stream.capture) {
    stream.capture->graph->nodes.push_back([operation = std::move(operation), cost](Stream& on) {
      on.clock.end += cost.gpu;
      if (operation) operation(on);
    });
    std::vector<CUgraphNode> dependencies = last_nodes(stream);
    const long place = stream.capture->captured[stream.id] = ++stream.captured[stream.id];
    stream.capture->nodes[{stream.id, place}] = {std::move(dependencies), stream.captured};
    return work;
  }
  stream.timeline->last = work;
  if (!machine->settings->tracks_work) {
    stream.timeline->finished = work;
    if (operation) operation(stream);
    return work;
  }
  Clock& clock = settled_clock(stream);
  clock.add(stream.timeline, work);
  Nanoseconds start = std::max(clock.end, host_time);
  clock.end = start + cost.gpu;
  publish(stream);
  if (operation) {
    operation(stream);
    publish(stream);  // a graph's nodes have added their time
  }
  announce({SIMCUDA_WORK, stream.handle, 0, cost.host, clock.end - start});
  return work;
}

// The same for work that a CUDA call launches.
inline long enqueue(Stream& stream, Operation operation = {}, double seconds = 0) {
  Cost cost{modelled(price::launch), modelled(std::max(seconds, price::least_kernel))};
  Launched& launched = this_thread().launched;
  launched = {stream.id, cost.gpu + (launched.stream == stream.id ? launched.duration : 0)};
  return enqueue(stream, std::move(operation), cost);
}

inline void launch(Stream& stream) {
  require(stream.device == &current_context(), CUDA_ERROR_INVALID_HANDLE,
          "a kernel is launched on a stream of a device that is not current");
  require(!machine->settings->compute || this_thread().kernels_allowed, CUDA_ERROR_NOT_SUPPORTED,
          "SIMCUDA_COMPUTE computes PyTorch's own ops, and cannot run this kernel");
  ++simcuda_launches;
  enqueue(stream);
}

inline void launch_graph(const Graph& graph, Stream& stream) {
  ++simcuda_launches;
  enqueue(stream, [nodes = graph.nodes](Stream& target) {
    for (const auto& node : nodes) node(target);
  });
}

// The work that a host query or wait on this stream is about.
inline Clock& observed_work(Stream& stream) {
  require_not_capturing(stream);
  require_usable(stream);
  require_capture_mode_allows();
  return settled_clock(stream);
}

inline CUresult progress(Clock& work) {
  spend(price::event_query);
  if (work.end > host_time) return CUDA_ERROR_NOT_READY;
  if (!machine->settings->lazy) work.finish();
  return work.finished() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

inline void wait_on_host(Clock& work) {
  ++machine->host_waits;
  work.finish();
}

inline void synchronize(Stream& stream) {
  wait_on_host(observed_work(stream));
  announce({SIMCUDA_AWAIT_STREAM, stream.handle, 0, 0, 0});
}

inline void synchronize(Device& device) {
  require_not_capturing(device);
  wait_on_host(device.all_work);
  announce({SIMCUDA_AWAIT_DEVICE, nullptr, 0, 0, 0});
}

// Under the blocking clock the call takes as long as a wait would. It still orders nothing.
inline void stall_if_blocking(const Device& device) {
  if (machine->settings->clock != Timing::blocking) return;
  host_time = std::max(host_time, device.all_work.end);
}

}  // namespace simcuda
