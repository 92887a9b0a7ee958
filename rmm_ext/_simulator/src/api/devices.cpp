// Devices and what they say about themselves.
#include "model/calls.hpp"

using namespace simcuda;

namespace {

// The most that one block may ask for, from the CUDA programming guide's table of capabilities.
int shared_memory_bytes(int capability) {
  if (capability < 80) return 64 << 10;
  if (capability == 80) return 163 << 10;
  return capability >= 90 && capability < 120 ? 227 << 10 : 99 << 10;
}

// Limits that have no setting are an A100's. The runtime numbers attributes as the driver does.
int attribute_of(const Device& device, int attribute) {
  const Settings& settings = *machine->settings;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return settings.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return settings.capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return settings.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
      return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return shared_memory_bytes(settings.capability);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 1410000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 5120;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return board_bus(device.board);
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return settings.virtual_memory;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return settings.virtual_memory && settings.exportable;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      return settings.virtual_memory && settings.fabric != Fabric::absent;
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
      return settings.numa_nodes ? device.board * settings.numa_nodes / settings.devices : -1;
    case 141:  // HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, which not all CUDA 12 headers name
      return settings.virtual_memory;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
      return settings.integrated;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

cudaDeviceProp properties_of(const Device& device) {
  auto get = [&](int attribute) { return attribute_of(device, attribute); };
  cudaDeviceProp p{};
  snprintf(p.name, sizeof p.name, "%s", device_name);
  p.uuid = board_uuid(device.board);
  p.totalGlobalMem = machine->settings->capacity;
  p.pciBusID = get(cudaDevAttrPciBusId);
  p.major = get(cudaDevAttrComputeCapabilityMajor);
  p.minor = get(cudaDevAttrComputeCapabilityMinor);
  p.warpSize = get(cudaDevAttrWarpSize);
  p.multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  p.l2CacheSize = get(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  p.maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; ++axis) {
    p.maxThreadsDim[axis] = get(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = get(cudaDevAttrMaxGridDimX + axis);
  }
  p.maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = get(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  p.regsPerMultiprocessor = get(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.integrated = get(cudaDevAttrIntegrated);
  p.unifiedAddressing = get(cudaDevAttrUnifiedAddressing);
  p.managedMemory = get(cudaDevAttrManagedMemory);
  p.concurrentManagedAccess = get(cudaDevAttrConcurrentManagedAccess);
  return p;
}

void write_bus_id(char* text, int length, const Device& device) {
  snprintf(text, length, "0000:%02X:00.0", board_bus(device.board));
}

constexpr unsigned query = unlocked | not_sticky;

}  // namespace

extern "C" {

CUresult cuDeviceGetCount(int* count) {
  return driver_call<query>(__func__, [&] { *count = machine->device_count; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return runtime_call<query>(__func__, [&] { *count = machine->device_count; });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return driver_call<query>(__func__, [&] { *device = device_at(index).index; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return driver_call<query>(__func__, [&] {
    device_at(device);
    snprintf(name, length, "%s", device_name);
  });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return driver_call<query>(__func__, [&] { *uuid = board_uuid(device_at(device).board); });
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  return driver_call<query>(__func__, [&] {
    device_at(device);
    *bytes = machine->settings->capacity;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return driver_call<query>(__func__, [&] { *value = attribute_of(device_at(device), attribute); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return runtime_call<query>(__func__,
                             [&] { *value = attribute_of(device_at(device), attribute); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return runtime_call<query>(__func__, [&] { *properties = properties_of(device_at(device)); });
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  return driver_call<query>(__func__, [&] { write_bus_id(text, length, device_at(device)); });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  return runtime_call<query>(__func__, [&] { write_bus_id(text, length, device_at(device)); });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return driver_call<query>(__func__,
                            [&] { *can = can_be_peers(device_at(device), device_at(peer)); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return runtime_call<query>(__func__,
                             [&] { *can = can_be_peers(device_at(device), device_at(peer)); });
}

}  // extern "C"
