// Sharing between processes: exported descriptors, fabric handles, and the older IPC handles.
#include "model/memory/sharing.hpp"

#include "model/calls.hpp"

using namespace simcuda;

extern "C" {

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return driver_call(__func__, [&] {
    require(!flags, "the flags must be zero");
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
      *static_cast<int*>(out) = export_descriptor(*physical_of(handle));
    } else if (type == CU_MEM_HANDLE_TYPE_FABRIC && machine->settings->fabric != Fabric::absent) {
      export_fabric(*static_cast<CUmemFabricHandle*>(out), *physical_of(handle));
    } else {
      refuse(CUDA_ERROR_NOT_SUPPORTED);
    }
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return driver_call(__func__, [&] {
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
      *handle = import_descriptor(int(address_of(shared)));
    } else if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      *handle = import_fabric(*static_cast<CUmemFabricHandle*>(shared));
    } else {
      refuse(CUDA_ERROR_NOT_SUPPORTED);
    }
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr start) {
  return driver_call<with_context>(__func__, [&] { export_allocation(handle->reserved, start); });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* start) {
  return runtime_call<with_context>(
      __func__, [&] { export_allocation(handle->reserved, address_of(start)); });
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* start, CUipcMemHandle handle, unsigned) {
  return driver_call<with_context>(__func__, [&] { *start = open_allocation(handle.reserved); });
}

cudaError_t cudaIpcOpenMemHandle(void** start, cudaIpcMemHandle_t handle, unsigned) {
  return runtime_call<with_context>(__func__,
                                    [&] { *start = pointer_to(open_allocation(handle.reserved)); });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return driver_call<with_context>(__func__, [&] { close_allocation(start); });
}

cudaError_t cudaIpcCloseMemHandle(void* start) {
  return runtime_call<with_context>(__func__, [&] { close_allocation(address_of(start)); });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return driver_call(__func__, [&] { export_event(handle->reserved, event_of(event)); });
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return runtime_call(__func__, [&] { export_event(handle->reserved, event_of(event)); });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  return driver_call<with_context>(__func__, [&] { *event = open_event(handle.reserved); });
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return runtime_call<with_context>(__func__, [&] { *event = open_event(handle.reserved); });
}

}  // extern "C"
