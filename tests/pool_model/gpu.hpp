// Two model GPUs behind the core's table of driver functions. Hold a `Locked` to touch them.
#pragma once

#include <string>

#include "base/lifetime.hpp"
#include "driver/driver.hpp"
#include "faults.hpp"
#include "host.hpp"

namespace model {

// clang-format off
#define MODEL_EVENTS(X)                                                                            \
  X(operations) X(allocations) X(refusals) X(justified_refusals) X(page_moves) X(page_returns)     \
  X(captures) X(recorded_streams) X(destroyed_streams) X(trims) X(streams_of_peers)                \
  X(host_faults) X(events) X(pauses) X(resumes) X(refused_pauses) X(refused_resumes)               \
  X(frees_while_paused) X(blocks_on_host) X(mem_pools) X(blocks_in_mem_pools) X(replacements)      \
  X(changed_settings) X(blocks_for_transports)
// clang-format on

// Counts that outlive the process of one seed.
struct Tally {
#define MODEL_COUNTS(member, ...) long member##_calls, member##_failures;
  RMM_EXT_DRIVER_FUNCTIONS(MODEL_COUNTS)
#undef MODEL_COUNTS
#define MODEL_COUNT(name) long name;
  MODEL_EVENTS(MODEL_COUNT)
#undef MODEL_COUNT
};

// What the driver saw of the operation that this thread is in.
struct Observed {
  bool in_core = false, fault = false, host_waited = false, stream_waited = false,
       changed_mappings = false;
  std::set<CUdeviceptr> mapped;
};

struct Gpu {
  explicit Gpu(int index) : index(index), timeline(index), memory(timeline, index) {}

  const int index;
  Timeline timeline;
  Memory memory;
  Host host{memory, timeline};
  std::size_t capacity = 0, others_bytes = 0, maximum_bytes = 0, overflow_bytes = 0;
  bool in_teardown = false;
  long device_waits = 0, stream_waits = 0;
  std::set<StreamId> capturing;
  std::map<CUevent, Clock> events;
  std::set<CUevent> captured_events;
  void (*while_host_waits)() = nullptr;
  std::int64_t announced_live_bytes = 0, announced_mapped_bytes = 0;

  std::size_t available_bytes() const { return capacity - others_bytes; }
};

inline Gpu* const gpus[] = {new Gpu(0), new Gpu(1)};
// The one that this thread acts on; within a driver call, that of the current context.
inline thread_local Gpu* gpu = gpus[0];
inline Faults& faults = *new Faults;
inline Tally* tally;
inline thread_local Observed observed;

// Runs a call to the core, whose own allocations on the host may fail too.
void in_core(auto call) {
  observed = {.in_core = true};
  const rmm_ext::ScopeExit leave{[] { observed.in_core = false; }};
  call();
}

// Whether this thread's context stack and capture mode are as they began.
bool thread_state_restored();

rmm_ext::Driver model_driver(bool context_events);

// Breaks the core from below, as if it lacked a line. False if there is no such mutation.
bool mutate(rmm_ext::Driver& table, const std::string& mutation);

}  // namespace model
