// Memory and events shared with other processes, which map the exporter's backing file.
#pragma once

#include <cstring>

#include "model/events.hpp"
#include "model/memory/virtual_memory.hpp"

namespace simcuda {

struct Export {
  enum Kind : unsigned { memory = 0x5ec0da01, event, descriptor, fabric };
  Kind kind;
  pid_t process;
  int board;
  int file = -1;
  off_t offset = 0;
  size_t bytes = 0;
  bool on_host = false;
  int numa_node = 0;
};
static_assert(sizeof(Export) <= CU_IPC_HANDLE_SIZE && sizeof(Export) <= sizeof(CUmemFabricHandle));

inline Export describe(Export::Kind kind, const Physical& physical, size_t bytes) {
  return {kind,  getpid(),         physical.device->board,         physical.file, physical.offset,
          bytes, physical.on_host, physical.properties.location.id};
}

inline int reopen(const Export& source) {
  auto path = "/proc/" + std::to_string(source.process) + "/fd/" + std::to_string(source.file);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

inline Device& device_on(int board) {
  for (int index = 0; index < machine->device_count; ++index) {
    if (machine->devices[index].board == board) return machine->devices[index];
  }
  refuse(CUDA_ERROR_INVALID_DEVICE);
}

inline std::shared_ptr<Physical> import_physical(const Export& source, Device& device, int file) {
  if (file < 0) refuse(CUDA_ERROR_INVALID_HANDLE);
  size_t bytes = round_up(source.bytes, granularity);
  std::shared_ptr<Physical> physical{new Physical{bytes, &device, file, source.offset}};
  physical->imported = true;
  physical->on_host = source.on_host;
  return physical;
}

// The descriptor's position points at an Export in the file's table. A position travels with a
// descriptor that is inherited or sent, but not with one reopened through /proc, which the real
// driver does not accept either.
inline int export_descriptor(Physical& physical) {
  require(physical.properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
          "the memory was not created as exportable");
  Export entry = describe(Export::descriptor, physical, physical.bytes);
  off_t position = machine->exports_used += sizeof entry;
  if (position + off_t{sizeof entry} > export_table_bytes) refuse(CUDA_ERROR_OUT_OF_MEMORY);
  int file = reopen(entry);
  if (file < 0 || pwrite(file, &entry, sizeof entry, position) != sizeof entry) {
    refuse(CUDA_ERROR_OPERATING_SYSTEM);
  }
  lseek(file, position, SEEK_SET);
  physical.exported = true;
  return file;
}

inline CUmemGenericAllocationHandle import_page(const Export& source, int file) {
  Device& device = source.on_host ? current_or_first() : device_on(source.board);
  auto physical = import_physical(source, device, file);
  physical->properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  physical->properties.location.type =
      source.on_host ? CU_MEM_LOCATION_TYPE_HOST_NUMA : CU_MEM_LOCATION_TYPE_DEVICE;
  physical->properties.location.id = source.on_host ? source.numa_node : device.index;
  return add_handle(physical);
}

inline CUmemGenericAllocationHandle import_descriptor(int file) {
  require_virtual_memory();
  Export entry{};
  if (pread(file, &entry, sizeof entry, lseek(file, 0, SEEK_CUR)) != sizeof entry ||
      entry.kind != Export::descriptor) {
    refuse(CUDA_ERROR_INVALID_VALUE);
  }
  return import_page(entry, fcntl(file, F_DUPFD_CLOEXEC, 0));
}

inline void write_handle(char* handle, const Export& source) {
  memset(handle, 0, CU_IPC_HANDLE_SIZE);
  memcpy(handle, &source, sizeof source);
}

// A fabric handle is plain bytes, which any process with an IMEX channel can import.
inline void export_fabric(CUmemFabricHandle& handle, Physical& physical) {
  require(physical.properties.requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC,
          "the memory was not created with fabric handles");
  write_handle(reinterpret_cast<char*>(handle.data),
               describe(Export::fabric, physical, physical.bytes));
  physical.exported = true;
}

inline CUmemGenericAllocationHandle import_fabric(const CUmemFabricHandle& handle) {
  require_virtual_memory();
  require_handle_types(CU_MEM_HANDLE_TYPE_FABRIC);
  Export source;
  memcpy(&source, handle.data, sizeof source);
  if (source.kind != Export::fabric) refuse(CUDA_ERROR_INVALID_VALUE);
  return import_page(source, reopen(source));
}

inline Export read_handle(const char* handle, Export::Kind kind) {
  Export source;
  memcpy(&source, handle, sizeof source);
  if (source.kind != kind) refuse(CUDA_ERROR_INVALID_VALUE);
  if (source.process == getpid()) refuse(CUDA_ERROR_INVALID_CONTEXT);
  return source;
}

inline void export_allocation(char* handle, CUdeviceptr address) {
  Mapping* mapping = mapping_at(address);
  if (!mapping || mapping->kind != Mapping::Kind::allocated) refuse(CUDA_ERROR_INVALID_VALUE);
  write_handle(handle, describe(Export::memory, *mapping->physical, mapping->bytes));
}

inline std::map<std::pair<pid_t, off_t>, CUdeviceptr>& opened_allocations() {
  static auto* opened = new std::map<std::pair<pid_t, off_t>, CUdeviceptr>;
  return *opened;
}

inline CUdeviceptr open_allocation(const char* handle) {
  Export source = read_handle(handle, Export::memory);
  auto key = std::pair{source.process, source.offset};
  if (auto found = opened_allocations().find(key); found != opened_allocations().end()) {
    ++mapping_at(found->second)->opens;
    return found->second;
  }
  Device& owner = device_on(source.board);
  Device& device = current_context();
  if (&owner != &device) {
    if (!can_be_peers(device, owner)) refuse(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    device.peers.insert(owner.index);
  }
  auto physical = import_physical(source, owner, reopen(source));
  CUdeviceptr start = place_anywhere({Mapping::Kind::opened, source.bytes, physical});
  return opened_allocations()[key] = start;
}

inline void close_allocation(CUdeviceptr start) {
  auto found = machine->mappings.find(start);
  require(found != machine->mappings.end() && found->second.kind == Mapping::Kind::opened,
          "the pointer did not come from opening an IPC handle");
  if (--found->second.opens) return;
  found->second.uses.finish();
  std::erase_if(opened_allocations(), [&](const auto& entry) { return entry.second == start; });
  remove_placed(start);
}

inline void export_event(char* handle, const Event& event) {
  require(event.flags & CU_EVENT_INTERPROCESS, CUDA_ERROR_INVALID_HANDLE,
          "the event was not created as interprocess");
  write_handle(handle, {Export::event, getpid(), event.device->board});
}

// Copies are made as they are queued, so to another process the event has always happened.
inline CUevent open_event(const char* handle) {
  read_handle(handle, Export::event);
  return create_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
}

}  // namespace simcuda
