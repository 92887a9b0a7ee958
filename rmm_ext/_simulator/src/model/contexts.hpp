// Initialisation, devices and each thread's current context.
#pragma once

#include "model/machine.hpp"

namespace simcuda {

// Whatever was constructed before CUDA started is destroyed after it has stopped.
inline void shut_down() {
  std::lock_guard guard{machine->lock};
  if (machine->ready.exchange(false)) machine->init_status = CUDA_ERROR_DEINITIALIZED;
}

inline CUresult status_without_init() {
  std::lock_guard guard{machine->lock};
  bool stopped = machine->init_status == CUDA_ERROR_DEINITIALIZED;
  return stopped ? CUDA_ERROR_DEINITIALIZED : CUDA_ERROR_NOT_INITIALIZED;
}

// Settings are read here and not at load, so that a forked test can choose its own.
inline CUresult initialize() {
  std::lock_guard guard{machine->lock};
  if (machine->init_status) return *machine->init_status;
  machine->faults.add_from_environment();
  auto boards = visible_boards(machine->settings.emplace().devices);
  if (boards.empty()) return *(machine->init_status = CUDA_ERROR_NO_DEVICE);
  if (std::set(boards.begin(), boards.end()).size() < boards.size()) {
    return *(machine->init_status = CUDA_ERROR_INVALID_DEVICE);
  }
  for (int board : boards) {
    Device& device = machine->devices[machine->device_count];
    device.index = machine->device_count++;
    device.board = board;
  }
  machine->stream_slots = std::vector<std::atomic<Stream*>>(max_streams);
  machine->usage = publish_usage();
  keeps_time = machine->settings->clock != Timing::off;
  machine->ready = true;
  std::atexit(shut_down);
  return *(machine->init_status = CUDA_SUCCESS);
}

inline Device& device_at(int index) {
  if (index < 0 || index >= machine->device_count) refuse(CUDA_ERROR_INVALID_DEVICE);
  return machine->devices[index];
}

inline bool can_be_peers(const Device& a, const Device& b) {
  return &a != &b && machine->settings->peer_access;
}

inline CUcontext handle_of(Device* device) { return reinterpret_cast<CUcontext>(device); }

inline Device& context_of(CUcontext handle) {
  auto* device = reinterpret_cast<Device*>(handle);
  require(device >= machine->devices && device < machine->devices + machine->device_count,
          CUDA_ERROR_INVALID_CONTEXT, "the handle is not a context");
  require(device->retained, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context has been released");
  return *device;
}

inline void retain(Device& device) {
  if (device.retained++) return;
  device.ever_active = machine->usage->boards[device.board].has_context = true;
  device.legacy_stream.reset(new Stream{&device, ++machine->last_id, false});
}

inline Device* current_or_null() {
  auto& stack = this_thread().contexts;
  return stack.empty() ? nullptr : stack.back();
}

inline Device& current_context() {
  Device* device = current_or_null();
  require(device, CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
  return context_of(handle_of(device));
}

inline void set_current(Device* device) {
  auto& stack = this_thread().contexts;
  if (!stack.empty()) stack.pop_back();
  if (device) stack.push_back(device);
}

inline int runtime_device() {
  Device* device = current_or_null();
  return device ? device->index : this_thread().selected;
}

inline Device& retain_for_runtime(Device& device) {
  std::lock_guard guard{machine->lock};
  if (!std::exchange(device.retained_by_runtime, true)) retain(device);
  return device;
}

// The runtime opens a context where the driver would demand one.
inline Device& runtime_context() {
  Device* device = current_or_null();
  if (!device || !device->retained) {
    set_current(device = &retain_for_runtime(device_at(runtime_device())));
  }
  return *device;
}

}  // namespace simcuda
