// Contexts, the current device, and operations on a whole context.
#include "model/calls.hpp"
#include "model/events.hpp"
#include "model/memory/memory.hpp"

using namespace simcuda;

namespace {

// The last release takes the context's allocations, streams and events with it.
void reset(Device& device) {
  device.all_work.finish();
  device.peers.clear();
  device.context_flags = 0;
  std::vector<CUdeviceptr> allocations;
  for (const auto& [start, mapping] : machine->mappings) {
    if (is_allocation(mapping) && mapping.physical->device == &device) allocations.push_back(start);
  }
  std::ranges::for_each(allocations, remove_placed);
  for (int i = 0; i < machine->used_slots; ++i) {
    auto& slot = machine->stream_slots[i];
    if (slot && slot.load()->device == &device) destroy_stream(reinterpret_cast<CUstream>(&slot));
  }
  for (Event* event : std::vector(machine->events.begin(), machine->events.end())) {
    if (event->device == &device) destroy(*event);
  }
  machine->usage->boards[device.board].has_context = false;
}

void enable_peer(Device& peer, unsigned flags) {
  require(!flags, "the flags must be zero");
  Device& device = current_context();
  if (!can_be_peers(device, peer)) refuse(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  if (!device.peers.insert(peer.index).second) refuse(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
}

CUresult record_context_event(CUcontext context, CUevent event) {
  return driver_call("cuCtxRecordEvent", [&] { record(event_of(event), context_of(context)); });
}

CUresult wait_context_event(CUcontext context, CUevent event) {
  return driver_call("cuCtxWaitEvent", [&] { wait(context_of(context), event_of(event)); });
}

constexpr unsigned bookkeeping = unlocked | not_sticky;

}  // namespace

extern "C" {

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return driver_call<not_sticky>(__func__, [&] {
    retain(device_at(device));
    *context = handle_of(&device_at(device));
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice index) {
  return driver_call<not_sticky>(__func__, [&] {
    Device& device = device_at(index);
    require(device.retained > device.retained_by_runtime, CUDA_ERROR_INVALID_CONTEXT,
            "the context is released more often than it was retained");
    if (!--device.retained) reset(device);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return driver_call<bookkeeping>(__func__, [&] {
    *active = device_at(device).retained > 0;
    *flags = device_at(device).context_flags;
  });
}

// A context's legacy stream lives exactly as long as it does, so one number serves for both.
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return driver_call<not_sticky>(__func__, [&] {
    if (!context && !current_or_null()) return CUDA_ERROR_INVALID_CONTEXT;  // a fair question
    *id = (context ? context_of(context) : current_context()).legacy_stream->id;
    return CUDA_SUCCESS;
  });
}

// The flags change nothing here. Synchronous copies always wait, as CU_CTX_SYNC_MEMOPS asks.
CUresult cuCtxSetFlags(unsigned flags) {
  return driver_call<with_context>(__func__, [&] {
    require(!(flags & ~CU_CTX_FLAGS_MASK), "unknown context flags");
    current_context().context_flags = flags;
  });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return driver_call<with_context>(__func__, [&] { *flags = current_context().context_flags; });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call<bookkeeping>(__func__, [&] { *context = handle_of(current_or_null()); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call<bookkeeping>(__func__,
                                  [&] { set_current(context ? &context_of(context) : nullptr); });
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  return driver_call<bookkeeping>(__func__,
                                  [&] { this_thread().contexts.push_back(&context_of(context)); });
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  return driver_call<bookkeeping>(__func__, [&] {
    require(current_or_null(), CUDA_ERROR_INVALID_CONTEXT, "there is no context to pop");
    if (context) *context = handle_of(current_or_null());
    set_current(nullptr);
  });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  return driver_call<bookkeeping>(__func__, [&] {
    if (!context && !current_or_null()) return CUDA_ERROR_INVALID_CONTEXT;  // a fair question
    *device = (context ? context_of(context) : current_context()).index;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

cudaError_t cudaGetDevice(int* device) {
  return runtime_call<bookkeeping>(__func__, [&] { *device = runtime_device(); });
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call<not_sticky>(__func__, [&] {
    set_current(&retain_for_runtime(device_at(device)));
    this_thread().selected = device;
  });
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return driver_call(__func__,
                     [&] { synchronize(context ? context_of(context) : current_context()); });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

cudaError_t cudaDeviceSynchronize() {
  return runtime_call(__func__, [] { synchronize(runtime_context()); });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return driver_call<with_context>(__func__, [&] { enable_peer(context_of(peer), flags); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return runtime_call<with_context>(__func__, [&] {
    enable_peer(device_at(peer), flags);
    retain_for_runtime(device_at(peer));
  });
}

// These two are resolved as they are looked up, so that dlsym finds nothing in an older driver.
static auto* resolve_record_event() {
  return has_context_events() ? record_context_event : nullptr;
}
static auto* resolve_wait_event() { return has_context_events() ? wait_context_event : nullptr; }
[[gnu::ifunc("resolve_record_event")]] CUresult cuCtxRecordEvent(CUcontext, CUevent);
[[gnu::ifunc("resolve_wait_event")]] CUresult cuCtxWaitEvent(CUcontext, CUevent);

}  // extern "C"
