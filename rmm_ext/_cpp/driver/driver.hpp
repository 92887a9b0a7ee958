// The CUDA driver calls that we need, loaded from libcuda.so.1 on first use.
#pragma once

#include <cuda.h>

#include <atomic>
#include <stdexcept>
#include <string>

namespace rmm_ext {

class CudaError : public std::runtime_error {
 public:
  CudaError(CUresult status, int device, const std::string& message)
      : std::runtime_error(message), status(status), device(device) {}

  CUresult status;
  int device;  // -1 if none in particular
};

// X(member, exported symbol, parameters). Symbols are spelt out, since what cuda.h's macros
// select differs between CUDA 12 and 13.
// clang-format off
#define RMM_EXT_DRIVER_FUNCTIONS(X)                                                                \
  X(init, "cuInit", unsigned)                                                                      \
  X(version, "cuDriverGetVersion", int*)                                                           \
  X(error_name, "cuGetErrorName", CUresult, const char**)                                          \
  X(error_string, "cuGetErrorString", CUresult, const char**)                                      \
  X(device_count, "cuDeviceGetCount", int*)                                                        \
  X(device_get, "cuDeviceGet", CUdevice*, int)                                                     \
  X(device_attribute, "cuDeviceGetAttribute", int*, CUdevice_attribute, CUdevice)                  \
  X(device_name, "cuDeviceGetName", char*, int, CUdevice)                                          \
  X(device_uuid, "cuDeviceGetUuid_v2", CUuuid*, CUdevice)                                          \
  X(device_memory, "cuDeviceTotalMem_v2", size_t*, CUdevice)                                       \
  X(can_access_peer, "cuDeviceCanAccessPeer", int*, CUdevice, CUdevice)                            \
  X(context_retain, "cuDevicePrimaryCtxRetain", CUcontext*, CUdevice)                              \
  X(context_state, "cuDevicePrimaryCtxGetState", CUdevice, unsigned*, int*)                        \
  X(context_current, "cuCtxGetCurrent", CUcontext*)                                                \
  X(context_device, "cuCtxGetDevice", CUdevice*)                                                   \
  X(context_push, "cuCtxPushCurrent_v2", CUcontext)                                                \
  X(context_pop, "cuCtxPopCurrent_v2", CUcontext*)                                                 \
  X(context_synchronize, "cuCtxSynchronize", void)                                                 \
  X(context_record_event, "cuCtxRecordEvent", CUcontext, CUevent)                                  \
  X(memory_info, "cuMemGetInfo_v2", size_t*, size_t*)                                              \
  X(allocate, "cuMemAlloc_v2", CUdeviceptr*, size_t)                                               \
  X(free, "cuMemFree_v2", CUdeviceptr)                                                             \
  X(host_allocate, "cuMemHostAlloc", void**, size_t, unsigned)                                     \
  X(host_free, "cuMemFreeHost", void*)                                                             \
  X(copy_to_host, "cuMemcpyDtoHAsync_v2", void*, CUdeviceptr, size_t, CUstream)                    \
  X(copy_to_device, "cuMemcpyHtoDAsync_v2", CUdeviceptr, const void*, size_t, CUstream)            \
  X(address_range, "cuMemGetAddressRange_v2", CUdeviceptr*, size_t*, CUdeviceptr)                  \
  X(granularity, "cuMemGetAllocationGranularity", size_t*, const CUmemAllocationProp*,             \
    CUmemAllocationGranularity_flags)                                                              \
  X(address_reserve, "cuMemAddressReserve", CUdeviceptr*, size_t, size_t, CUdeviceptr,             \
    unsigned long long)                                                                            \
  X(address_free, "cuMemAddressFree", CUdeviceptr, size_t)                                         \
  X(create, "cuMemCreate", CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*,      \
    unsigned long long)                                                                            \
  X(release, "cuMemRelease", CUmemGenericAllocationHandle)                                         \
  X(map, "cuMemMap", CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle,                    \
    unsigned long long)                                                                            \
  X(unmap, "cuMemUnmap", CUdeviceptr, size_t)                                                      \
  X(set_access, "cuMemSetAccess", CUdeviceptr, size_t, const CUmemAccessDesc*, size_t)             \
  X(export_handle, "cuMemExportToShareableHandle", void*, CUmemGenericAllocationHandle,            \
    CUmemAllocationHandleType, unsigned long long)                                                 \
  X(import_handle, "cuMemImportFromShareableHandle", CUmemGenericAllocationHandle*, void*,         \
    CUmemAllocationHandleType)                                                                     \
  X(stream_create, "cuStreamCreate", CUstream*, unsigned)                                          \
  X(stream_id, "cuStreamGetId", CUstream, unsigned long long*)                                     \
  X(stream_context, "cuStreamGetCtx", CUstream, CUcontext*)                                        \
  X(stream_flags, "cuStreamGetFlags", CUstream, unsigned*)                                         \
  X(stream_capturing, "cuStreamIsCapturing", CUstream, CUstreamCaptureStatus*)                     \
  X(stream_capture_info, "cuStreamGetCaptureInfo_v3", CUstream, CUstreamCaptureStatus*,            \
    cuuint64_t*, CUgraph*, const CUgraphNode**, const CUgraphEdgeData**, size_t*)                  \
  X(stream_capture_graph, "cuStreamGetCaptureInfo_v2", CUstream, CUstreamCaptureStatus*,           \
    cuuint64_t*, CUgraph*, const CUgraphNode**, size_t*)                                           \
  X(user_object_create, "cuUserObjectCreate", CUuserObject*, void*, CUhostFn, unsigned, unsigned)  \
  X(user_object_release, "cuUserObjectRelease", CUuserObject, unsigned)                            \
  X(graph_retain_user_object, "cuGraphRetainUserObject", CUgraph, CUuserObject, unsigned,          \
    unsigned)                                                                                      \
  X(node_dependencies, "cuGraphNodeGetDependencies_v2", CUgraphNode, CUgraphNode*,                 \
    CUgraphEdgeData*, size_t*)                                                                     \
  X(stream_wait_event, "cuStreamWaitEvent", CUstream, CUevent, unsigned)                           \
  X(stream_synchronize, "cuStreamSynchronize", CUstream)                                           \
  X(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode", CUstreamCaptureMode*)              \
  X(event_create, "cuEventCreate", CUevent*, unsigned)                                             \
  X(event_record, "cuEventRecord", CUevent, CUstream)                                              \
  X(event_query, "cuEventQuery", CUevent)                                                          \
  X(event_synchronize, "cuEventSynchronize", CUevent)
// clang-format on

[[noreturn]] void throw_cuda_error(CUresult status, const char* call, int device);

// A function that an old driver lacks is null here; calling it gives CUDA_ERROR_NOT_SUPPORTED.
template <class Signature>
struct DriverFunction {
  const char* symbol;
  Signature* address = nullptr;

  explicit operator bool() const noexcept { return address != nullptr; }

  CUresult operator()(auto... arguments) const {
    return address ? address(arguments...) : CUDA_ERROR_NOT_SUPPORTED;
  }

  // The same call, throwing CudaError unless it succeeds.
  void checked(int device, auto... arguments) const {
    if (CUresult status = (*this)(arguments...)) throw_cuda_error(status, symbol, device);
  }

  // As `checked`, but returns whether the status was the one failure that is `expected`.
  bool fails_with(CUresult expected, int device, auto... arguments) const {
    const CUresult status = (*this)(arguments...);
    if (status && status != expected) throw_cuda_error(status, symbol, device);
    return status == expected;
  }
};

struct Driver {
#define RMM_EXT_DECLARE(member, symbol, ...) DriverFunction<CUresult(__VA_ARGS__)> member{symbol};
  RMM_EXT_DRIVER_FUNCTIONS(RMM_EXT_DECLARE)
#undef RMM_EXT_DECLARE
};

// Loads and initialises the driver, or throws a CudaError that says what is missing.
const Driver& driver();
bool driver_loaded() noexcept;

// Runs the core over another implementation of the calls. `table` must outlive every use.
void use_driver(const Driver& table);

// Whether this is a fork of a process that had used the driver. CUDA is unusable there, and our
// locks may be held by threads that no longer exist: frees do nothing, everything else throws.
extern std::atomic<bool> forked;
inline bool in_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

[[noreturn]] void throw_forked();

inline void refuse_if_forked() {
  if (in_forked_child()) [[unlikely]]
    throw_forked();
}

// For clean-up that cannot throw. Silent once the driver has shut down.
void warn(const std::exception& error, const char* consequence) noexcept;

}  // namespace rmm_ext
