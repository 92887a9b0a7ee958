// Work that touches memory: copies, fills, and a test's stand-in for a kernel.
#pragma once

#include <cstring>

#include "model/computing.hpp"
#include "model/memory/memory.hpp"

namespace simcuda {

struct Access {
  CUdeviceptr start;
  size_t bytes;  // of each run, if there are axes
  bool writes;
  bool on_device;  // the caller has said that this is device memory
  Device* by;      // whose rights count
  bool by_kernel = false;
  const char* name = "a copy or fill";
  std::vector<Axis> axes{};

  size_t extent() const { return Footprint{0, long(bytes), axes}.end(); }
};

inline bool may_access(const Mapping& mapping, const Device& device, bool writes, bool by_kernel) {
  if (mapping.kind == Mapping::Kind::mapped) {
    return (writes ? mapping.writers : mapping.readers) >> device.index & 1;
  }
  // The driver stages a copy of cuMemAlloc memory through the host when it has to.
  const Device& owner = *mapping.physical->device;
  return !by_kernel || mapping.kind == Mapping::Kind::managed || &owner == &device ||
         device.peers.contains(owner.index);
}

// Two addresses of one page are coherent only once the work on the first has completed.
inline void use_alias(Physical& physical, CUdeviceptr alias, const Stream& stream) {
  require(physical.last_alias == alias || stream.clock.covers(physical.uses),
          CUDA_ERROR_ILLEGAL_ADDRESS, "work may still be using the page at another address");
  physical.last_alias = alias;
  physical.uses.merge(stream.clock);
}

inline std::string describe(const Touch& touch) {
  return std::string{touch.writes ? "a write" : "a read"} + " by " + touch.name + " on stream " +
         std::to_string(touch.stream);
}

// CUDA would give no error, so a race is reported, once for each kind, and the call goes on.
inline void check_race(const Access& access, CUdeviceptr alias, size_t bytes, Touches& touches,
                       const Stream& stream) {
  Touch touch{long(access.start - alias),
              long(access.bytes),
              access.axes,
              access.writes,
              access.name,
              stream.id,
              stream.timeline->last};
  if (const Touch* earlier = touches.conflict(touch, stream.clock, bytes)) {
    std::string text = "nothing orders " + describe(touch) + " after " + describe(*earlier);
    if (machine->violations.expected || machine->reported_races.insert(text).second) {
      machine->violations.report("race", text.c_str());
    }
  }
  touches.add(std::move(touch), stream.timeline);
}

// A graph is replayed on one stream, so its branches are checked against each other as they are
// captured, each on a time line that counts its nodes.
inline void check_branches(std::span<const Access> accesses, const Stream& stream) {
  Capture& capture = *stream.capture;
  Stream branch{stream.device, stream.id, false};
  branch.timeline = capture.timelines.try_emplace(stream.id, branch.timeline).first->second;
  branch.timeline->last = stream.captured.at(stream.id);
  for (auto& [id, timeline] : capture.timelines) {
    if (stream.captured.contains(id)) branch.clock.add(timeline, stream.captured.at(id));
  }
  for (const Access& access : accesses) {
    auto found = find_range(machine->mappings, access.start);
    for (; found != machine->mappings.end() && found->first < access.start + access.extent();
         ++found) {
      const Physical& physical = *found->second.physical;
      check_race(access, found->first, physical.bytes, capture.touches[physical.offset], branch);
    }
  }
}

// Checks the access, and notes that the stream's last work uses those mappings.
inline void use(const Access& access, const Stream& stream) {
  auto found = find_range(machine->mappings, access.start);
  if (found == machine->mappings.end()) {
    bool reserved = find_range(machine->reservations, access.start) != machine->reservations.end();
    return require(!reserved && (!access.on_device || is_pinned(access.start)),
                   "the address is not mapped device memory");
  }
  for (size_t covered = 0; covered < access.extent(); ++found) {
    require(found != machine->mappings.end() && found->first <= access.start + covered &&
                (!covered || found->second.kind == Mapping::Kind::mapped),
            "the range runs past its allocation or mapping");
    Mapping& mapping = found->second;
    require(may_access(mapping, *access.by, access.writes, access.by_kernel),
            "the device has no access rights to the memory");
    if (mapping.deferred) map_in_linux(found->first, mapping, PROT_READ | PROT_WRITE);
    Physical& physical = *mapping.physical;
    if (machine->settings->races) {
      check_race(access, found->first, physical.bytes, physical.touches, stream);
    }
    use_alias(physical, found->first, stream);
    mapping.uses.merge(stream.clock);
    covered = found->first + mapping.bytes - access.start;
  }
}

inline size_t bytes_on_host(CUdeviceptr start, size_t bytes) {
  size_t total = 0;
  if (!machine->host_page_bytes) return total;
  auto found = find_range(machine->mappings, start);
  for (; found != machine->mappings.end() && found->first < start + bytes; ++found) {
    if (!found->second.physical->on_host) continue;
    total += std::min<CUdeviceptr>(start + bytes, found->first + found->second.bytes) -
             std::max(start, found->first);
  }
  return total;
}

inline double fill_seconds(const Access& to) {
  return std::max(to.bytes / price::memory, bytes_on_host(to.start, to.bytes) / price::host_pages);
}

inline double copy_seconds(const Access& to, const Access& from) {
  if (!keeps_time) return 0;
  const Mapping *target = mapping_at(to.start), *source = mapping_at(from.start);
  if (!target || !source || target->physical->on_host || source->physical->on_host) {
    return to.bytes / price::host_link;
  }
  if (target->physical->device != source->physical->device) return to.bytes / price::peer_link;
  return 2 * to.bytes / price::memory;
}

inline void copy(Stream& stream, Access to, Access from) {
  if (!to.bytes) return;
  if (mapping_at(from.start) && !mapping_at(to.start)) ++simcuda_copies_to_host;
  enqueue(
      stream,
      [to, from](Stream& target) {
        use(to, target);
        use(from, target);
        write_bytes(to.bytes,
                    [=] { memmove(pointer_to(to.start), pointer_to(from.start), to.bytes); });
      },
      copy_seconds(to, from));
}

// A plain copy reaches both ends from the stream's device.
inline void copy(Stream& stream, CUdeviceptr to, bool to_device, CUdeviceptr from, bool from_device,
                 size_t bytes) {
  copy(stream, {to, bytes, true, to_device, stream.device},
       {from, bytes, false, from_device, stream.device});
}

// A peer copy reaches each end from the device that is named for it.
inline void copy_peer(Stream& stream, CUdeviceptr to, Device& to_device, CUdeviceptr from,
                      Device& from_device, size_t bytes) {
  copy(stream, {to, bytes, true, true, &to_device}, {from, bytes, false, true, &from_device});
}

template <class Value>
void fill(Stream& stream, CUdeviceptr to, Value value, size_t count) {
  if (!count) return;
  require(to % sizeof(Value) == 0, "the address is not aligned to the size of the value");
  Access access{to, count * sizeof(Value), true, true, stream.device};
  enqueue(
      stream,
      [=](Stream& target) {
        use(access, target);
        write_bytes(access.bytes,
                    [=] { std::fill_n(static_cast<Value*>(pointer_to(to)), count, value); });
      },
      keeps_time ? fill_seconds(access) : 0);
}

// A synchronous copy is queued on the legacy stream and then waited for.
template <class Queue>
void synchronously(Queue queue) {
  Stream& stream = stream_of(nullptr);
  Clock& work = observed_work(stream);
  queue(stream);
  work.finish();
  announce({SIMCUDA_AWAIT_STREAM, stream.handle, 0, 0, 0});
}

}  // namespace simcuda
