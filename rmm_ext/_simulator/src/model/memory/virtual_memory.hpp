// Address reservations, physical handles, mappings and their access rights.
#pragma once

#include <bit>
#include <ranges>
#include <span>

#include "model/memory/memory.hpp"

namespace simcuda {

inline void require_virtual_memory() {
  if (!machine->settings->virtual_memory) refuse(CUDA_ERROR_NOT_SUPPORTED);
}

inline Device& device_at(const CUmemLocation& location) {
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location is not a device");
  return device_at(location.id);
}

inline bool names_host(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_HOST ||
         location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
}

// Checks where a page is to be created.
inline bool is_host(const CUmemLocation& location) {
  require(location.type != CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT, "a NUMA node must be named");
  if (location.type == CU_MEM_LOCATION_TYPE_HOST) {
    require(driver_version() >= 13000, "before CUDA 13, host memory must name a NUMA node");
    return true;
  }
  if (location.type != CU_MEM_LOCATION_TYPE_HOST_NUMA) return false;
  const int nodes = machine->settings->numa_nodes;
  require(nodes || location.id == 0, "where there is no NUMA, the node must be 0");
  if (nodes && (location.id < 0 || location.id >= nodes)) refuse(CUDA_ERROR_INVALID_VALUE);
  return true;
}

inline void require_handle_types(unsigned wanted) {
  const Settings& settings = *machine->settings;
  unsigned advertised = 0;
  if (settings.exportable) advertised |= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  if (settings.fabric != Fabric::absent) advertised |= CU_MEM_HANDLE_TYPE_FABRIC;
  if (wanted & ~advertised) refuse(CUDA_ERROR_NOT_SUPPORTED);
  if (wanted & CU_MEM_HANDLE_TYPE_FABRIC && settings.fabric == Fabric::refused) {
    refuse(CUDA_ERROR_NOT_PERMITTED);
  }
}

inline CUdeviceptr reserve(size_t bytes, size_t alignment, CUdeviceptr hint) {
  require_virtual_memory();
  size_t host_page = getpagesize();
  require(bytes && bytes % host_page == 0 && hint % host_page == 0,
          "the size and address must be multiples of the host's page size");
  require(!alignment || std::has_single_bit(alignment), "the alignment is not a power of two");
  CUdeviceptr start = reserve_addresses(bytes, std::max(alignment, granularity), hint);
  machine->reservations[start] = bytes;
  spend_on_memory(price::reserve);
  return start;
}

inline bool overlaps_mapping(CUdeviceptr start, size_t bytes) {
  auto next = machine->mappings.lower_bound(start);
  return mapping_at(start) || (next != machine->mappings.end() && next->first - start < bytes);
}

inline void free_reservation(CUdeviceptr start, size_t bytes) {
  auto found = machine->reservations.find(start);
  require(found != machine->reservations.end() && found->second == bytes,
          "the range is not exactly one reservation");
  require(!overlaps_mapping(start, bytes), "the reservation still has mappings");
  munmap(pointer_to(start), bytes);
  machine->reservations.erase(found);
  spend_on_memory(price::unreserve);
}

inline CUmemGenericAllocationHandle add_handle(const std::shared_ptr<Physical>& physical) {
  auto handle = reinterpret_cast<CUmemGenericAllocationHandle>(physical.get());
  ++physical->handles;
  machine->handles[handle] = physical;
  return handle;
}

inline const std::shared_ptr<Physical>& physical_of(CUmemGenericAllocationHandle handle) {
  auto found = machine->handles.find(handle);
  require(found != machine->handles.end(), "the handle is not live physical memory");
  return found->second;
}

inline std::shared_ptr<Physical> create_host_page(size_t bytes, const CUmemAllocationProp& wanted) {
  require(wanted.location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA || !wanted.requestedHandleTypes,
          "host memory that names no NUMA node cannot be exported");
  if (!machine->settings->host_pages) refuse(CUDA_ERROR_NOT_SUPPORTED);
  if (wanted.location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA &&
      machine->settings->refusing_nodes.contains(wanted.location.id)) {
    refuse(CUDA_ERROR_INVALID_VALUE);
  }
  return create_on_host(bytes);
}

inline std::shared_ptr<Physical> create_device_page(size_t bytes,
                                                    const CUmemAllocationProp& wanted) {
  Device& device = device_at(wanted.location);
  const Settings& settings = *machine->settings;
  if (wanted.allocFlags.gpuDirectRDMACapable && settings.refuse_rdma) {
    refuse(CUDA_ERROR_INVALID_DEVICE);
  }
  bool fits = bytes <= free_bytes(device);
  auto physical = create_physical(device, bytes, settings.wsl);
  physical->overcommitted = !fits;
  return physical;
}

inline CUmemGenericAllocationHandle create_handle(size_t bytes, const CUmemAllocationProp& wanted) {
  require_virtual_memory();
  require(wanted.type == CU_MEM_ALLOCATION_TYPE_PINNED, "the allocation type must be pinned");
  require(bytes && bytes % granularity == 0, "the size is not a multiple of the granularity");
  require_handle_types(wanted.requestedHandleTypes);
  auto physical = is_host(wanted.location) ? create_host_page(bytes, wanted)
                                           : create_device_page(bytes, wanted);
  physical->properties = wanted;
  spend_on_memory(by_size(bytes, price::create));
  return add_handle(physical);
}

inline void release_handle(CUmemGenericAllocationHandle handle) {
  spend_on_memory(by_size(physical_of(handle)->bytes, price::release));
  if (!--physical_of(handle)->handles) machine->handles.erase(handle);
  ++machine->memory_calls;
}

inline void map(CUdeviceptr start, size_t bytes, size_t offset,
                CUmemGenericAllocationHandle handle) {
  const auto& physical = physical_of(handle);
  require(start % granularity == 0, "the address is not a multiple of the granularity");
  require(!offset && bytes == physical->bytes, CUDA_ERROR_NOT_SUPPORTED,
          "a handle must be mapped whole");
  auto reserved = find_range(machine->reservations, start);
  require(reserved != machine->reservations.end() &&
              bytes <= reserved->first + reserved->second - start,
          "the range is not inside a reservation");
  require(!overlaps_mapping(start, bytes), "the range is already mapped");
  ++machine->memory_calls;
  spend_on_memory(price::map);
  place(start, {Mapping::Kind::mapped, bytes, physical}, PROT_NONE);
}

inline auto whole_mappings(CUdeviceptr start, size_t bytes) {
  auto first = machine->mappings.find(start), last = first;
  size_t covered = 0;
  while (covered < bytes && last != machine->mappings.end() && last->first == start + covered &&
         last->second.kind == Mapping::Kind::mapped) {
    covered += last++->second.bytes;
  }
  require(bytes && covered == bytes, "the range is not made of whole mappings");
  return std::ranges::subrange{first, last};
}

inline void unmap(CUdeviceptr start, size_t bytes) {
  require_capture_mode_allows();  // it may synchronize
  auto range = whole_mappings(start, bytes);
  for (auto& [address, mapping] : range) {
    require(mapping.uses.finished(), CUDA_ERROR_ILLEGAL_ADDRESS,
            "queued work still uses the memory");
  }
  machine->memory_calls += std::ranges::distance(range);
  stall_if_blocking(*range.front().second.physical->device);
  spend_on_memory(std::ranges::distance(range) * price::unmap);
  mmap(pointer_to(start), bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
       -1, 0);
  machine->mappings.erase(range.begin(), range.end());
}

inline void make_resident(Physical& physical) {
  if (!physical.overcommitted) return;
  const Device& device = *physical.device;
  if (device.used + device.taken_by_others > machine->settings->capacity) {
    refuse(CUDA_ERROR_NOT_READY);
  }
  physical.overcommitted = false;
}

inline void check_grant(const CUmemAccessDesc& grant, const Physical& physical) {
  require(grant.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ||
              grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READ ||
              grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
          "unknown access flags");
  if (names_host(grant.location)) {  // the node's number is ignored
    require(grant.location.type == physical.properties.location.type,
            "the CPU can only be given access to pages created with that type of host location");
    return;
  }
  Device& device = device_at(grant.location);
  if (physical.on_host || physical.device == &device) return;
  if (!can_be_peers(device, *physical.device)) refuse(CUDA_ERROR_INVALID_DEVICE);
}

inline void apply_grant(const CUmemAccessDesc& grant, Mapping& mapping) {
  if (names_host(grant.location)) {
    mapping.cpu_rights = grant.flags;
    return;
  }
  unsigned long bit = 1ul << grant.location.id;
  bool writes = grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  mapping.readers = (mapping.readers & ~bit) | (grant.flags ? bit : 0);
  mapping.writers = (mapping.writers & ~bit) | (writes ? bit : 0);
}

inline CUmemAccess_flags rights_of(const CUmemLocation& location, const Mapping& mapping) {
  if (names_host(location)) return mapping.cpu_rights;
  int index = device_at(location).index;
  if (mapping.writers >> index & 1) return CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  if (mapping.readers >> index & 1) return CU_MEM_ACCESS_FLAGS_PROT_READ;
  return CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

inline void set_access(CUdeviceptr start, size_t bytes, std::span<const CUmemAccessDesc> grants) {
  auto range = whole_mappings(start, bytes);
  require(!grants.empty(), "no access is described");
  for (const auto& grant : grants) {
    for (auto& [address, mapping] : range) check_grant(grant, *mapping.physical);
  }
  for (auto& [address, mapping] : range) make_resident(*mapping.physical);
  stall_if_blocking(*range.front().second.physical->device);
  for (auto& [address, mapping] : range) {
    spend_on_memory(by_size(mapping.bytes, price::set_access));
    if (!mapping.deferred) mprotect(pointer_to(address), mapping.bytes, PROT_READ | PROT_WRITE);
  }
  for (const auto& grant : grants) {
    for (auto& [address, mapping] : range) apply_grant(grant, mapping);
  }
}

}  // namespace simcuda
