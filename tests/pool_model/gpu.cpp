#include "gpu.hpp"

#include "base/errors.hpp"

namespace model {
namespace {

thread_local int pushed_contexts = 0, pushed_devices[8];
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext context_of(int device) { return CUcontext(std::uintptr_t(0xc0 + device)); }
int device_of(CUcontext context) { return int(std::uintptr_t(context) - 0xc0); }

void need_context() { require(pushed_contexts, "a driver call was made with no current context"); }

void unsafe_in_capture() {
  need_context();
  require(gpu->capturing.empty() || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
          "a call that needs relaxed mode ruined a capture");
}

void forbidden_in_capture() {
  need_context();
  require(gpu->capturing.empty(), "a fence, a wait or an unmap ruined a capture");
}

StreamId live_stream(CUstream handle) {
  need_context();
  const StreamId stream = gpu->timeline.find(handle);
  require(stream, "a destroyed stream was used");
  return stream;
}

StreamId uncaptured_stream(CUstream handle) {
  const StreamId stream = live_stream(handle);
  require(!gpu->capturing.contains(stream), "a call on a capturing stream ruined its capture");
  return stream;
}

Clock& clock_of(CUevent event) {
  require(gpu->events.contains(event), "an unknown event was used");
  require(!gpu->captured_events.contains(event), "a query of a captured event ruined a capture");
  return gpu->events[event];
}

void wait_on_host(const Clock& clock) {
  observed.host_waited = true;
  if (gpu->while_host_waits) gpu->while_host_waits();
  gpu->timeline.finish(clock);
}

bool has_room(std::size_t bytes) {
  const std::size_t held = gpu->memory.held_bytes() + bytes;
  require(held <= gpu->maximum_bytes, "the maximum was exceeded");
  return held <= gpu->available_bytes();
}

template <class T, class Value>
CUresult answer(T* out, Value value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

// The calls as they are when nothing fails. Those left out answer "not supported".
rmm_ext::Driver faultless() {
  using Handle = Memory::Handle;
  using Flags = unsigned long long;
  constexpr CUresult ok = CUDA_SUCCESS;
  rmm_ext::Driver table;

  table.device_count.address = [](int* count) { return answer(count, std::size(gpus)); };
  table.device_get.address = [](CUdevice* device, int index) { return answer(device, index); };
  table.can_access_peer.address = [](int* can, CUdevice, CUdevice) { return answer(can, 1); };
  table.device_attribute.address = [](int* value, CUdevice_attribute which, CUdevice) {
    if (which == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID) return answer(value, -1);
    return answer(value, which != CU_DEVICE_ATTRIBUTE_INTEGRATED);
  };
  table.device_memory.address = [](size_t* bytes, CUdevice device) {
    return answer(bytes, gpus[device]->capacity);
  };
  table.memory_info.address = [](size_t* free, size_t* total) {
    need_context();
    *total = gpu->capacity;
    return answer(free, gpu->available_bytes() - gpu->memory.held_bytes());
  };

  table.context_retain.address = [](CUcontext* out, CUdevice device) {
    return answer(out, context_of(device));
  };
  table.context_state.address = [](CUdevice, unsigned*, int* active) { return answer(active, 1); };
  table.context_current.address = [](CUcontext* context) {
    return answer(context, pushed_contexts ? context_of(gpu->index) : nullptr);
  };
  table.context_device.address = [](CUdevice* device) {
    need_context();
    return answer(device, gpu->index);
  };
  table.context_push.address = [](CUcontext context) {
    pushed_devices[pushed_contexts++] = device_of(context);
    return ok;
  };
  table.context_pop.address = [](CUcontext*) { return need_context(), --pushed_contexts, ok; };
  table.exchange_capture_mode.address = [](CUstreamCaptureMode* mode) {
    observed.mapped.clear();  // the pool has moved on: a later unmap takes nothing back
    return std::swap(*mode, capture_mode), ok;
  };
  table.context_synchronize.address = [] {
    forbidden_in_capture();
    ++gpu->device_waits;
    wait_on_host(gpu->timeline.after_everything());
    return ok;
  };
  table.context_record_event.address = [](CUcontext context, CUevent event) {
    forbidden_in_capture();
    gpu->captured_events.erase(event);
    require(device_of(context) == gpu->index, "a fence was recorded in another GPU's context");
    clock_of(event) = gpu->timeline.after_everything();
    return ok;
  };

  table.granularity.address = [](size_t* bytes, const CUmemAllocationProp*,
                                 CUmemAllocationGranularity_flags) {
    return answer(bytes, granule);
  };
  table.address_reserve.address = [](CUdeviceptr* out, size_t bytes, size_t, CUdeviceptr, Flags) {
    return answer(out, gpu->memory.reserve(bytes));
  };
  table.address_free.address = [](CUdeviceptr address, size_t bytes) {
    gpu->memory.free_addresses(address, bytes);
    return ok;
  };
  table.create.address = [](Handle* handle, size_t bytes, const CUmemAllocationProp* where, Flags) {
    unsafe_in_capture();
    require(bytes && bytes % granule == 0, "a page is not a multiple of the granularity");
    const bool on_host = where->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
    require(where->location.id == (on_host ? 0 : gpu->index), "a page was created elsewhere");
    require(!on_host || gpu->memory.host_bytes() + bytes <= gpu->overflow_bytes,
            "overflow took more of the host than it may");
    if (!on_host && !has_room(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    observed.changed_mappings = true;
    return answer(handle, gpu->memory.create(bytes, on_host));
  };
  table.release.address = [](Handle handle) { return gpu->memory.release(handle), ok; };
  table.map.address = [](CUdeviceptr address, size_t bytes, size_t, Handle handle, Flags) {
    unsafe_in_capture();
    observed.changed_mappings = true;
    observed.mapped.insert(address);
    gpu->memory.map(address, bytes, handle);
    return ok;
  };
  table.unmap.address = [](CUdeviceptr address, size_t bytes) {
    if (observed.mapped.contains(address)) {
      unsafe_in_capture();
    } else {
      forbidden_in_capture();
    }
    observed.changed_mappings = true;
    gpu->memory.unmap(address, bytes);
    return ok;
  };
  table.set_access.address = [](CUdeviceptr address, size_t bytes, const CUmemAccessDesc* to,
                                size_t) {
    unsafe_in_capture();
    if (to->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
      gpu->memory.let_cpu_in(address);
    } else {
      gpu->memory.allow(address, bytes);
    }
    return ok;
  };

  table.allocate.address = [](CUdeviceptr* address, size_t bytes) {
    unsafe_in_capture();
    return has_room(bytes) ? answer(address, gpu->memory.allocate(bytes))
                           : CUDA_ERROR_OUT_OF_MEMORY;
  };
  table.free.address = [](CUdeviceptr address) {
    forbidden_in_capture();
    gpu->timeline.finish(gpu->timeline.after_everything());
    gpu->memory.free(address);
    return ok;
  };
  table.host_allocate.address = [](void** memory, size_t bytes, unsigned) {
    unsafe_in_capture();
    return answer(memory, gpu->host.pin(bytes));
  };
  table.host_free.address = [](void* memory) {
    forbidden_in_capture();
    gpu->host.unpin(memory);  // it waits for the device
    return ok;
  };
  table.copy_to_host.address = [](void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    require(uncaptured_stream(stream) == Timeline::legacy, "the model copies on one stream only");
    forbidden_in_capture();
    gpu->host.save(to, from, bytes);
    return ok;
  };
  table.copy_to_device.address = [](CUdeviceptr to, const void* from, size_t bytes,
                                    CUstream stream) {
    require(uncaptured_stream(stream) == Timeline::legacy, "the model copies on one stream only");
    forbidden_in_capture();
    gpu->host.restore(to, from, bytes);
    return ok;
  };

  table.stream_id.address = [](CUstream stream, unsigned long long* id) {
    return answer(id, uncaptured_stream(stream));
  };
  table.stream_flags.address = [](CUstream stream, unsigned* flags) {
    return answer(flags, !gpu->timeline.is_blocking(uncaptured_stream(stream)));
  };
  table.stream_context.address = [](CUstream stream, CUcontext* context) {
    uncaptured_stream(stream);
    return answer(context, context_of(gpu->index));
  };
  table.stream_capturing.address = [](CUstream stream, CUstreamCaptureStatus* status) {
    return answer(status, gpu->capturing.contains(live_stream(stream)));
  };
  table.stream_wait_event.address = [](CUstream stream, CUevent event, unsigned) {
    ++gpu->stream_waits;
    observed.stream_waited = true;
    gpu->timeline.wait(uncaptured_stream(stream), clock_of(event));
    return ok;
  };
  table.stream_synchronize.address = [](CUstream stream) {
    unsafe_in_capture();
    wait_on_host(gpu->timeline.after(uncaptured_stream(stream)));
    return ok;
  };

  table.event_create.address = [](CUevent* event, unsigned) {
    need_context();
    static std::uintptr_t last = 0;
    gpu->events[*event = CUevent(++last)];
    return ok;
  };
  table.event_record.address = [](CUevent event, CUstream stream) {
    const StreamId after = live_stream(stream);
    // Harmless in a capture, unless somebody then asks about the event.
    gpu->captured_events.erase(event);
    clock_of(event) = gpu->timeline.at_event_on(after);
    if (gpu->capturing.contains(after)) gpu->captured_events.insert(event);
    return ok;
  };
  table.event_query.address = [](CUevent event) {
    unsafe_in_capture();
    return gpu->timeline.finished(clock_of(event)) ? ok : CUDA_ERROR_NOT_READY;
  };
  table.event_synchronize.address = [](CUevent event) {
    unsafe_in_capture();
    wait_on_host(clock_of(event));
    return ok;
  };
  return table;
}

const rmm_ext::Driver calls = faultless();

template <auto Function, auto... Candidates>
constexpr bool is_one_of = ([] {
  if constexpr (std::is_same_v<decltype(Function), decltype(Candidates)>)
    return Function == Candidates;
  else
    return false;
}() || ...);

// A call that takes another back reports its failure but still takes effect: nothing could
// recover from that, and what is tested is that the error itself does no harm.
template <auto Function, class... Arguments>
bool takes_back(Arguments... arguments) {
  using rmm_ext::Driver;
  if constexpr (is_one_of<Function, &Driver::unmap>)
    return gpu->in_teardown || observed.mapped.contains(std::get<0>(std::tuple{arguments...}));
  else if constexpr (is_one_of<Function, &Driver::exchange_capture_mode>)
    return ((*arguments != CU_STREAM_CAPTURE_MODE_RELAXED) && ...);
  else
    return is_one_of<Function, &Driver::release, &Driver::context_pop, &Driver::address_free,
                     &Driver::host_free>;
}

template <auto Function, auto Calls, auto Failures, class... Arguments>
CUresult counted(Arguments... arguments) {
  using rmm_ext::Driver;
  Locked locked;
  const rmm_ext::ScopeExit restore{[acted_on = gpu] { gpu = acted_on; }};
  if (pushed_contexts) gpu = gpus[pushed_devices[pushed_contexts - 1]];
  ++(tally->*Calls);
  narrate("  %s\n", (calls.*Function).symbol);
  if (!faults.strikes()) return (calls.*Function)(arguments...);
  ++(tally->*Failures);
  narrate("  %s fails\n", (calls.*Function).symbol);
  observed.fault = true;
  if (takes_back<Function>(arguments...)) (calls.*Function)(arguments...);
  constexpr bool takes_memory =
      is_one_of<Function, &Driver::create, &Driver::map, &Driver::set_access,
                &Driver::address_reserve, &Driver::allocate, &Driver::host_allocate>;
  return takes_memory && faults.coin() ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

}  // namespace

bool thread_state_restored() {
  return !pushed_contexts && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

rmm_ext::Driver model_driver(bool context_events) {
  rmm_ext::Driver table;
#define MODEL_COUNTED(member, ...) \
  if (calls.member)                \
    table.member.address =         \
        counted<&rmm_ext::Driver::member, &Tally::member##_calls, &Tally::member##_failures>;
  RMM_EXT_DRIVER_FUNCTIONS(MODEL_COUNTED)
#undef MODEL_COUNTED
  if (!context_events) table.context_record_event.address = nullptr;
  return table;
}

}  // namespace model

void* operator new(std::size_t bytes) {
  using namespace model;
  // In a teardown a failed unmap takes effect, so its error must not get lost.
  const bool exempt = Locked::depth || (observed.fault && gpu->in_teardown);
  if (observed.in_core && !exempt && faults.started()) {
    Locked locked;
    if (faults.strikes()) {
      ++tally->host_faults;
      narrate("  a host allocation fails\n");
      observed.fault = true;
      throw std::bad_alloc();
    }
  }
  return std::malloc(bytes);
}

void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
void operator delete(void* ptr) noexcept { std::free(ptr); }
void operator delete(void* ptr, std::size_t) noexcept { std::free(ptr); }
