// The functions of simcuda.h. They are not CUDA calls: they are not counted and never fail.
#include "model/calls.hpp"
#include "model/memory/access.hpp"
#include "simcuda.h"

using namespace simcuda;

namespace {

template <class Body>
auto locked(Body body) {
  std::lock_guard guard{machine->lock};
  return body();
}

Device& numbered(int device) {
  if (device >= 0 && device < max_devices) return machine->devices[device];
  fprintf(stderr, "simcuda: a test asked about device %d\n", device);
  abort();
}

Stream& test_stream(void* handle) { return runtime_stream(static_cast<CUstream>(handle)); }

// The unfinished work that tests have queued, so that it is found after its stream has died.
class TrackedWork {
 public:
  long add(const Stream& stream, long work) {
    if (stream.capture || stream.timeline->finished >= work) return work;
    if (work_.size() >= prune_at_) {
      std::erase_if(work_, [](const auto& entry) { return entry.second->finished >= entry.first; });
      prune_at_ = 2 * work_.size() + 64;
    }
    work_[work] = stream.timeline;
    return work;
  }

  bool precedes(long work, const Clock& clock) const {
    auto found = work_.find(work);
    return found == work_.end() || clock.covers(*found->second, work);
  }

 private:
  std::map<long, std::shared_ptr<Timeline>> work_;
  size_t prune_at_ = 0;
};

TrackedWork& tracked() {
  static auto* work = new TrackedWork;
  return *work;
}

template <class Matches>
long count_calls(Matches matches) {
  std::lock_guard guard{machine->lock};
  long total = 0;
  for (int i = 0; i < machine->function_count; ++i) {
    if (!matches(machine->functions[i])) continue;
    total += machine->calls_of_ended_threads[i];
    for (const Thread* thread : machine->threads) total += thread->calls[i];
  }
  return total;
}

}  // namespace

long simcuda_launches = 0, simcuda_copies_to_host = 0;

unsigned long simcuda_contexts() {
  std::lock_guard guard{machine->lock};
  unsigned long bits = 0;
  for (int i = 0; i < max_devices; ++i) bits |= size_t{machine->devices[i].ever_active} << i;
  return bits;
}

size_t simcuda_used(int device) {
  return locked([&] { return numbered(device).used; });
}

size_t simcuda_peak(int device) {
  return locked([&] { return numbered(device).peak; });
}

void simcuda_take(int device, long bytes) {
  std::lock_guard guard{machine->lock};
  size_t& taken = numbered(device).taken_by_others;
  taken = std::max(0l, long(taken) + bytes);
}

int simcuda_owner(const void* pointer) {
  std::lock_guard guard{machine->lock};
  const Mapping* mapping = mapping_at(address_of(pointer));
  return mapping ? mapping->physical->device->index : -1;
}

size_t simcuda_host_used() { return locked(host_used); }

size_t simcuda_on_host(const void* pointer, size_t bytes) {
  return locked([&] { return bytes_on_host(address_of(pointer), bytes); });
}

int simcuda_is_managed(const void* pointer) {
  std::lock_guard guard{machine->lock};
  const Mapping* mapping = mapping_at(address_of(pointer));
  return mapping && mapping->kind == Mapping::Kind::managed;
}

int simcuda_can_access(const void* pointer, int device) {
  std::lock_guard guard{machine->lock};
  const Mapping* mapping = mapping_at(address_of(pointer));
  return mapping && device < machine->device_count &&
         may_access(*mapping, numbered(device), true, true);
}

int simcuda_cpu_can_access(const void* pointer, size_t bytes) {
  std::lock_guard guard{machine->lock};
  for (CUdeviceptr next = address_of(pointer); next < address_of(pointer) + bytes;) {
    auto found = find_range(machine->mappings, next);
    if (found == machine->mappings.end()) return false;
    if (found->second.cpu_rights != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return false;
    next = found->first + found->second.bytes;
  }
  return true;
}

int simcuda_numa_node(const void* pointer) {
  std::lock_guard guard{machine->lock};
  const Mapping* mapping = mapping_at(address_of(pointer));
  if (!mapping) return -1;
  const CUmemLocation& location = mapping->physical->properties.location;
  return location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA ? location.id : -1;
}

long simcuda_physical(const void* pointer) {
  std::lock_guard guard{machine->lock};
  auto found = find_range(machine->mappings, address_of(pointer));
  if (found == machine->mappings.end()) return -1;
  return found->second.physical->offset + (address_of(pointer) - found->first);
}

long simcuda_calls(const char* function) {
  return count_calls([name = without_version(function)](auto& other) { return other == name; });
}

long simcuda_driver_calls() {
  return count_calls([](auto&) { return true; });
}

double simcuda_memory_seconds() {
  return locked([] { return machine->memory_seconds; });
}

long simcuda_memory_calls() {
  return locked([] { return machine->memory_calls; });
}

long simcuda_host_waits() {
  return locked([] { return machine->host_waits; });
}

long simcuda_live_events() {
  return locked([] { return machine->events.size(); });
}

long simcuda_live_streams() {
  return locked([] { return machine->used_slots - machine->free_slots.size(); });
}

long simcuda_mappings() {
  std::lock_guard guard{machine->lock};
  return std::ranges::count_if(machine->mappings, [](const auto& entry) {
    return entry.second.kind == Mapping::Kind::mapped;
  });
}

size_t simcuda_reserved_addresses() {
  std::lock_guard guard{machine->lock};
  size_t total = 0;
  for (auto [start, bytes] : machine->reservations) total += bytes;
  return total;
}

long simcuda_enqueue(void* stream) { return simcuda_enqueue_access(stream, nullptr, 0); }

long simcuda_enqueue_access(void* handle, const void* pointer, size_t bytes) {
  return checked("a test's kernel", [&] {
    Stream& stream = test_stream(handle);
    Access access{address_of(pointer), bytes, true, true, stream.device, true, "a test's kernel"};
    long work = enqueue(stream, [access](Stream& target) {
      if (access.bytes) use(access, target);
    });
    return tracked().add(stream, work);
  });
}

int simcuda_ordered(void*, long work, void* second) {
  return 1 == checked(__func__, [&] {
           Stream& stream = test_stream(second);
           Clock clock = stream.clock;
           add_implicit_waits(clock, stream);
           return work > 0 && tracked().precedes(work, clock);
         });
}

int simcuda_finished(long work) {
  return locked([&] { return work > 0 && tracked().precedes(work, {}); });
}

void simcuda_finish() {
  std::lock_guard guard{machine->lock};
  for (int i = 0; i < machine->device_count; ++i) machine->devices[i].all_work.finish();
}

void simcuda_finish_stream(void* stream) {
  checked(__func__, [&] {
    test_stream(stream).clock.finish();
    return 0;
  });
}

void simcuda_fail(const char* function, long nth, int status, long times) {
  locked([&] { machine->faults.add(function, nth, status, times); });
}

long simcuda_clear_failures() {
  return locked([] { return machine->faults.clear(); });
}

void simcuda_sticky_error(int status) { machine->faults.sticky = CUresult(status); }

long simcuda_violations() {
  return locked([] { return machine->violations.count; });
}

void simcuda_expect_violations(int expected) {
  std::lock_guard guard{machine->lock};
  machine->violations.expected = expected;
  if (expected) machine->violations.expected_text.clear();
}

const char* simcuda_expected_violations() { return machine->violations.expected_text.c_str(); }
