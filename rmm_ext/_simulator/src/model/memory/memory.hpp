// Physical memory, and the allocations that cuMemAlloc and its relatives make of it.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include "model/streams.hpp"

namespace simcuda {

constexpr size_t largest_range = size_t{1} << 47;
constexpr off_t export_table_bytes = 1 << 30;  // the start of the backing file; see sharing.hpp

inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
inline void* pointer_to(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
inline CUdeviceptr address_of(const void* pointer) { return CUdeviceptr(pointer); }
inline size_t size_of(size_t bytes) { return bytes; }
inline size_t size_of(const Mapping& mapping) { return mapping.bytes; }

// The entry of `ranges` that holds the address, or its end.
template <class Ranges>
auto find_range(Ranges& ranges, CUdeviceptr address) {
  auto next = ranges.upper_bound(address);
  if (next == ranges.begin()) return ranges.end();
  --next;
  return address - next->first < size_of(next->second) ? next : ranges.end();
}

inline Mapping* mapping_at(CUdeviceptr address) {
  auto found = find_range(machine->mappings, address);
  return found == machine->mappings.end() ? nullptr : &found->second;
}

inline bool is_pinned(CUdeviceptr address) {
  return find_range(machine->pinned, address) != machine->pinned.end();
}

inline void spend_on_memory(double seconds) {
  machine->memory_seconds += seconds * machine->settings->price_factor;
  spend(seconds * machine->settings->price_factor);
}

inline size_t free_bytes(const Device& device) {
  size_t capacity = machine->settings->capacity;
  return capacity - std::min(capacity, device.used + device.taken_by_others);
}

inline void set_used(Device& device, size_t bytes) {
  device.used = machine->usage->boards[device.board].bytes = bytes;
  device.peak = std::max(device.peak, bytes);
}

inline int backing_file() {
  if (machine->backing < 0) {
    machine->backing = memfd_create("simcuda", MFD_CLOEXEC);
    machine->backing_used = export_table_bytes;
  }
  return machine->backing;
}

inline size_t host_used() {
  size_t total = machine->host_page_bytes;
  for (auto [start, bytes] : machine->pinned) total += bytes;
  return total;
}

inline void require_room_on_host(size_t bytes) {
  size_t capacity = machine->settings->host_capacity;
  if (bytes > capacity - std::min(capacity, host_used())) refuse(CUDA_ERROR_OUT_OF_MEMORY);
}

inline std::shared_ptr<Physical> new_physical(Device& device, size_t bytes) {
  int file = backing_file();
  off_t offset = machine->backing_used, end = offset + bytes;
  if (end > machine->backing_size) {
    if (ftruncate(file, 2 * end) != 0) refuse(CUDA_ERROR_OPERATING_SYSTEM);
    machine->backing_size = 2 * end;
  }
  machine->backing_used = end;
  return std::shared_ptr<Physical>{new Physical{bytes, &device, file, offset}};
}

inline std::shared_ptr<Physical> create_physical(Device& device, size_t bytes, bool may_overflow) {
  ++machine->memory_calls;
  if (bytes > (may_overflow ? largest_range : free_bytes(device))) refuse(CUDA_ERROR_OUT_OF_MEMORY);
  auto physical = new_physical(device, bytes);
  set_used(device, device.used + bytes);
  return physical;
}

inline Device& current_or_first() {
  Device* current = current_or_null();
  return current ? *current : machine->devices[0];
}

inline std::shared_ptr<Physical> create_on_host(size_t bytes) {
  ++machine->memory_calls;
  require_room_on_host(bytes);
  auto physical = new_physical(current_or_first(), bytes);
  physical->on_host = true;
  machine->host_page_bytes += bytes;
  return physical;
}

inline Physical::~Physical() {
  if (imported) {
    ::close(file);
    return;
  }
  if (on_host) {
    machine->host_page_bytes -= bytes;
  } else {
    set_used(*device, device->used - bytes);
  }
  // An exported handle's bytes live on for whoever holds its descriptor.
  if (!exported) fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

inline CUdeviceptr reserve_addresses(size_t bytes, size_t alignment, CUdeviceptr hint = 0) {
  if (bytes > largest_range || alignment > largest_range) refuse(CUDA_ERROR_OUT_OF_MEMORY);
  void* raw = mmap(pointer_to(hint), bytes + alignment, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (raw == MAP_FAILED) refuse(CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr start = round_up(address_of(raw), alignment);
  if (start != address_of(raw)) munmap(raw, start - address_of(raw));
  munmap(pointer_to(start + bytes), address_of(raw) + alignment - start);
  return start;
}

inline void map_in_linux(CUdeviceptr start, Mapping& mapping, int protection) {
  const Physical& physical = *mapping.physical;
  if (mmap(pointer_to(start), physical.bytes, protection, MAP_FIXED | MAP_SHARED, physical.file,
           physical.offset) == MAP_FAILED) {
    refuse(CUDA_ERROR_OUT_OF_MEMORY);
  }
  mapping.deferred = false;
}

// Linux allows a process about 65,000 mappings, and the driver eight times as many. So once there
// are many, Linux maps a page only when a copy or a fill reaches it.
inline void place(CUdeviceptr start, Mapping mapping, int protection) {
  const Settings& settings = *machine->settings;
  if (machine->mappings.size() >= settings.most_mappings) refuse(CUDA_ERROR_OUT_OF_MEMORY);
  mapping.deferred = mapping.kind == Mapping::Kind::mapped && !settings.compute &&
                     machine->mappings.size() >= 16384;
  if (!mapping.deferred) map_in_linux(start, mapping, protection);
  mapping.buffer_id = ++machine->last_buffer_id;
  machine->mappings.emplace(start, std::move(mapping));
}

inline CUdeviceptr place_anywhere(Mapping mapping) {
  CUdeviceptr start = reserve_addresses(mapping.physical->bytes, granularity);
  place(start, std::move(mapping), PROT_READ | PROT_WRITE);
  return start;
}

inline void remove_placed(CUdeviceptr start) {
  auto found = machine->mappings.find(start);
  munmap(pointer_to(start), found->second.physical->bytes);
  machine->mappings.erase(found);
}

inline CUdeviceptr allocate(size_t bytes, Mapping::Kind kind) {
  require_capture_mode_allows();
  size_t rounded = round_up(std::min(bytes, 2 * largest_range), granularity);
  bool managed = kind == Mapping::Kind::managed;
  auto physical = create_physical(current_context(), rounded, managed);
  spend_on_memory(price::malloc);
  return place_anywhere({kind, bytes, physical});
}

inline bool is_allocation(const Mapping& mapping) {
  return mapping.kind == Mapping::Kind::allocated || mapping.kind == Mapping::Kind::managed;
}

inline void free_allocation(CUdeviceptr start) {
  if (!start) return;
  require_capture_mode_allows();
  auto found = machine->mappings.find(start);
  require(found != machine->mappings.end() && is_allocation(found->second),
          "the pointer is not the start of a live allocation");
  ++machine->memory_calls;
  wait_on_host(found->second.physical->device->all_work);
  found->second.uses.finish();
  spend_on_memory(by_size(found->second.physical->bytes, price::free));
  remove_placed(start);
}

inline void* allocate_pinned(size_t bytes) {
  require_capture_mode_allows();
  if (!bytes) return nullptr;
  require_room_on_host(bytes);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) refuse(CUDA_ERROR_OUT_OF_MEMORY);
  machine->pinned[address_of(start)] = bytes;
  spend(bytes * price::pin);
  return start;
}

inline void free_pinned(void* start) {
  if (!start) return;
  require_capture_mode_allows();
  auto entry = machine->pinned.extract(address_of(start));
  require(bool(entry), "the pointer is not the start of pinned memory");
  munmap(start, entry.mapped());
  spend(entry.mapped() * price::unpin);
}

inline void register_host(void* start, size_t bytes) {
  require_capture_mode_allows();
  if (is_pinned(address_of(start))) refuse(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  machine->pinned[address_of(start)] = bytes;
  spend(bytes * price::pin_registered);
}

inline void unregister_host(void* start) {
  auto entry = machine->pinned.extract(address_of(start));
  if (!entry) refuse(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  spend(entry.mapped() * price::unpin);
}

}  // namespace simcuda
