// Allocations, pinned host memory, and questions about pointers.
#include "model/memory/memory.hpp"

#include "model/calls.hpp"

using namespace simcuda;

namespace {

void memory_info(size_t* free, size_t* total) {
  // An integrated GPU does not count the page cache as free, though the system would give it up.
  size_t page_cache = machine->settings->integrated ? machine->settings->capacity / 2 : 0;
  if (free) *free = std::max(free_bytes(current_context()), page_cache) - page_cache;
  if (total) *total = machine->settings->capacity;
}

CUdeviceptr allocate_some(size_t bytes, Mapping::Kind kind) {
  require(bytes, "the size is zero");
  return allocate(bytes, kind);
}

// False for ordinary host memory, of which the driver knows nothing.
bool pointer_attribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  auto found = find_range(machine->mappings, address);
  const Mapping* mapping = mapping_at(address);
  bool known = mapping || is_pinned(address);
  auto give = [&]<class T>(T value) { *static_cast<T*>(out) = known ? value : T{}; };
  auto is = [&](Mapping::Kind kind) { return mapping && mapping->kind == kind; };
  Device* device = mapping ? mapping->physical->device : current_or_null();
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      give(is(Mapping::Kind::mapped) ? nullptr : handle_of(device));
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      give(unsigned(mapping && !mapping->physical->on_host ? CU_MEMORYTYPE_DEVICE
                                                           : CU_MEMORYTYPE_HOST));
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      give(address);
      break;
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      give(!mapping || is(Mapping::Kind::managed) || mapping->cpu_rights ? address : 0);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      give(device ? device->index : 0);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      give(unsigned(is(Mapping::Kind::managed)));
      break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      give(unsigned(is(Mapping::Kind::allocated)));
      break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      if (!mapping && known) refuse(CUDA_ERROR_NOT_SUPPORTED);  // pinned memory is not numbered
      give(mapping ? mapping->buffer_id : 0);
      break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      give(uint64_t(mapping ? mapping->physical->properties.requestedHandleTypes : 0));
      break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      give(CUmemoryPool{});
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: {
      std::pair<CUdeviceptr, size_t> range{};
      if (is(Mapping::Kind::mapped)) {
        range = *find_range(machine->reservations, address);
      } else if (known) {
        range = mapping ? std::pair<const CUdeviceptr, size_t>{found->first, mapping->bytes}
                        : *find_range(machine->pinned, address);
      }
      give(CUdeviceptr{attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? range.second : range.first});
      break;
    }
    default:
      refuse(CUDA_ERROR_NOT_SUPPORTED);
  }
  return known;
}

}  // namespace

extern "C" {

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return driver_call<with_context>(__func__, [&] { memory_info(free, total); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call<with_context>(__func__, [&] { memory_info(free, total); });
}

CUresult cuMemAlloc_v2(CUdeviceptr* start, size_t bytes) {
  return driver_call<with_context>(
      __func__, [&] { *start = allocate_some(bytes, Mapping::Kind::allocated); });
}

cudaError_t cudaMalloc(void** start, size_t bytes) {
  *start = nullptr;
  return runtime_call<with_context>(__func__, [&] {
    if (bytes) *start = pointer_to(allocate(bytes, Mapping::Kind::allocated));
  });
}

CUresult cuMemAllocManaged(CUdeviceptr* start, size_t bytes, unsigned) {
  return driver_call<with_context>(__func__,
                                   [&] { *start = allocate_some(bytes, Mapping::Kind::managed); });
}

cudaError_t cudaMallocManaged(void** start, size_t bytes, unsigned) {
  return runtime_call<with_context>(
      __func__, [&] { *start = pointer_to(allocate_some(bytes, Mapping::Kind::managed)); });
}

CUresult cuMemFree_v2(CUdeviceptr start) {
  return driver_call<with_context>(__func__, [&] { free_allocation(start); });
}

cudaError_t cudaFree(void* start) {
  return runtime_call<with_context>(__func__, [&] { free_allocation(address_of(start)); });
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) {
  return driver_call<with_context>(__func__, [&] { *start = allocate_pinned(bytes); });
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return runtime_call<with_context>(__func__, [&] { *start = allocate_pinned(bytes); });
}

CUresult cuMemAllocHost_v2(void** start, size_t bytes) { return cuMemHostAlloc(start, bytes, 0); }

cudaError_t cudaMallocHost(void** start, size_t bytes) { return cudaHostAlloc(start, bytes, 0); }

CUresult cuMemFreeHost(void* start) {
  return driver_call(__func__, [&] { free_pinned(start); });
}

cudaError_t cudaFreeHost(void* start) {
  return runtime_call(__func__, [&] { free_pinned(start); });
}

CUresult cuMemHostRegister_v2(void* start, size_t bytes, unsigned) {
  return driver_call<with_context>(__func__, [&] { register_host(start, bytes); });
}

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  return runtime_call<with_context>(__func__, [&] { register_host(start, bytes); });
}

CUresult cuMemHostUnregister(void* start) {
  return driver_call(__func__, [&] { unregister_host(start); });
}

cudaError_t cudaHostUnregister(void* start) {
  return runtime_call(__func__, [&] { unregister_host(start); });
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return driver_call<with_context>(__func__, [&] {
    auto found = find_range(machine->mappings, address);
    if (found == machine->mappings.end()) refuse(CUDA_ERROR_NOT_FOUND);
    if (start) *start = found->first;
    if (bytes) *bytes = found->second.bytes;
  });
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  return driver_call(__func__, [&] {
    return pointer_attribute(out, attribute, address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** out,
                                CUdeviceptr address) {
  return driver_call(__func__, [&] {
    for (unsigned i = 0; i < count; ++i) pointer_attribute(out[i], attributes[i], address);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  return runtime_call(__func__, [&] {
    *out = {};
    out->device = cudaInvalidDeviceId;
    if (const Mapping* mapping = mapping_at(address_of(pointer))) {
      bool managed = mapping->kind == Mapping::Kind::managed;
      out->type = managed ? cudaMemoryTypeManaged : cudaMemoryTypeDevice;
      if (mapping->physical->on_host) out->type = cudaMemoryTypeHost;
      out->device = mapping->physical->device->index;
    } else if (is_pinned(address_of(pointer))) {
      out->type = cudaMemoryTypeHost;
      out->device = runtime_device();
    }
    if (out->type != cudaMemoryTypeUnregistered) out->devicePointer = const_cast<void*>(pointer);
    if (out->type != cudaMemoryTypeDevice) out->hostPointer = const_cast<void*>(pointer);
  });
}

}  // extern "C"
