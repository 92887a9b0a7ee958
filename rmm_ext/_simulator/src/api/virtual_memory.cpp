// Virtual memory management. None of it needs a current context.
#include "model/memory/virtual_memory.hpp"

#include "model/calls.hpp"

using namespace simcuda;

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  return driver_call(__func__, [&] {
    require_virtual_memory();
    if (!is_host(properties->location)) device_at(properties->location);
    *bytes = granularity;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return driver_call(__func__, [&] {
    require(!flags, "the flags must be zero");
    *start = reserve(bytes, alignment, hint);
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  return driver_call(__func__, [&] { free_reservation(start, bytes); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return driver_call(__func__, [&] {
    require(!flags, "the flags must be zero");
    *handle = create_handle(bytes, *properties);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return driver_call(__func__, [&] { release_handle(handle); });
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return driver_call(__func__, [&] {
    require(!flags, "the flags must be zero");
    map(start, bytes, offset, handle);
  });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  return driver_call(__func__, [&] { unmap(start, bytes); });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc* grants,
                        size_t count) {
  return driver_call(__func__, [&] { set_access(start, bytes, {grants, count}); });
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location,
                        CUdeviceptr address) {
  return driver_call(__func__, [&] {
    const Mapping* mapping = mapping_at(address);
    if (!mapping || mapping->kind != Mapping::Kind::mapped) refuse(CUDA_ERROR_INVALID_VALUE);
    *flags = rights_of(*location, *mapping);
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  return driver_call(__func__, [&] {
    const Mapping* mapping = mapping_at(address_of(pointer));
    if (!mapping || mapping->kind != Mapping::Kind::mapped) refuse(CUDA_ERROR_INVALID_VALUE);
    *handle = add_handle(mapping->physical);
  });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  return driver_call(__func__, [&] { *properties = physical_of(handle)->properties; });
}

}  // extern "C"
