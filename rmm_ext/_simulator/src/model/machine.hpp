// The state of the simulated GPUs in this process, and of each thread that uses them.
#pragma once

#include <cuda.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>

#include "model/errors.hpp"
#include "model/faults.hpp"
#include "model/ordering/order.hpp"
#include "model/ordering/races.hpp"
#include "model/settings.hpp"
#include "model/usage.hpp"

namespace simcuda {

constexpr int max_functions = 256;
constexpr int max_streams = 1 << 16;

struct Capture;
struct Device;
struct Stream;
struct Thread;

using Operation = std::function<void(Stream&)>;         // runs as its work is queued
using NodeCounts = std::map<unsigned long long, long>;  // captured work, by stream id

struct Stream {
  Device* device;
  unsigned long long id;
  bool blocking;  // ordered against the legacy default stream
  int priority = 0;
  CUstream handle = nullptr;
  std::shared_ptr<Timeline> timeline = std::make_shared<Timeline>();
  Clock clock{};  // what new work on this stream comes after
  std::shared_ptr<Capture> capture{};
  NodeCounts captured{};
};

struct Event {
  Device* device;
  unsigned flags;
  Clock clock{};
  std::optional<std::chrono::steady_clock::time_point> recorded{};
  long record = 0;                     // numbered across the whole process
  std::shared_ptr<Capture> capture{};  // set if it was last recorded in one
  NodeCounts captured{};
};

struct Graph {
  std::vector<Operation> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

// What a CUgraphNode points to, while its capture lasts.
struct CapturedNode {
  std::vector<CUgraphNode> dependencies;
  NodeCounts behind;  // itself included
};

struct Capture {
  unsigned long long id;
  CUstreamCaptureMode mode;
  Thread* thread;
  Stream* origin;
  Graph* graph;
  std::vector<Stream*> streams{};
  NodeCounts captured{};
  std::map<NodeCounts::value_type, CapturedNode> nodes{};  // by stream and place in it
  std::vector<CUgraphNode> last_described{};
  bool invalidated = false;
  bool ended = false;
  std::map<unsigned long long, std::shared_ptr<Timeline>> timelines{};  // see check_branches()
  std::map<off_t, Touches> touches{};
};

// A device with its primary context, the only kind that is modelled.
struct Device {
  int index = 0, board = 0;
  std::atomic<int> retained{0};
  bool retained_by_runtime = false, ever_active = false;
  unsigned context_flags = 0;
  size_t used = 0, peak = 0, taken_by_others = 0;
  std::set<int> peers;
  std::unique_ptr<Stream> legacy_stream;
  Clock all_work, blocking_work, barrier;
};

// Bytes on a device or the host, kept in a range of the process's backing file so that they can be
// mapped twice and shared with another process.
struct Physical {
  size_t bytes;
  Device* device;
  int file;
  off_t offset;
  CUmemAllocationProp properties{};
  bool on_host = false;  // then `device` is only the one that was current, and is not charged
  bool imported = false, exported = false;
  bool overcommitted = false;  // created past the capacity, which WSL2 allows
  int handles = 0;
  CUdeviceptr last_alias = 0;  // the mapping through which `uses` reach it
  Clock uses{};
  Touches touches{};
  ~Physical();
};

struct Mapping {
  enum class Kind { allocated, managed, mapped, opened };  // cuMemAlloc, -Managed, cuMemMap, cuIpc*
  Kind kind;
  size_t bytes;
  std::shared_ptr<Physical> physical;
  unsigned long readers = 0, writers = 0;  // a bit for each device; cuMemMap memory only
  CUmemAccess_flags cpu_rights = CU_MEM_ACCESS_FLAGS_PROT_NONE;  // host pages only
  unsigned long long buffer_id = 0;
  int opens = 1;
  bool deferred = false;  // Linux does not map it yet; see `place`
  Clock uses{};
};

// What a thread has queued on one stream since it began an op.
struct Launched {
  unsigned long long stream = 0;
  Nanoseconds duration = 0;
  bool awaited = false;  // and has then waited for, as `.item()` does
};

struct Thread {
  std::vector<Device*> contexts;  // the driver's stack; the runtime's current device is its top
  int selected = 0;               // the runtime's device while that stack is empty
  int last_error = 0;
  bool in_callback = false;
  Launched launched;
  bool kernels_allowed = false;                       // see launch()
  std::vector<std::function<void()>> pending_writes;  // see computing.hpp
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::map<Device*, std::unique_ptr<Stream>> default_streams;
  std::vector<std::function<void()>> callbacks;  // the user's code, to run outside the lock
  std::atomic<long> calls[max_functions]{};      // per thread, so that counting does not contend
};

struct Machine {
  std::recursive_mutex lock;
  std::atomic<bool> ready{false};
  std::optional<CUresult> init_status;
  std::optional<Settings> settings;
  int device_count = 0;
  Device devices[max_devices];
  Usage* usage = nullptr;

  std::set<Thread*> threads;
  std::string functions[max_functions];
  int function_count = 0;
  long calls_of_ended_threads[max_functions]{};
  long memory_calls = 0, host_waits = 0;
  double memory_seconds = 0;  // in the calls that get, map and release device memory
  Faults faults;
  Violations violations;
  std::set<std::string> reported_races;

  // A stream's handle is the address of its slot, and slots are reused, as real handles are.
  std::vector<std::atomic<Stream*>> stream_slots{};
  std::vector<int> free_slots;
  int used_slots = 0;
  unsigned long long last_id = 0;
  long last_work = 0, last_record = 0;
  std::unordered_set<Event*> events;
  std::unordered_set<Graph*> graphs;
  std::vector<std::shared_ptr<Capture>> captures;
  std::atomic<int> capture_count{0};

  size_t host_page_bytes = 0;
  unsigned long long last_buffer_id = 0;
  int backing = -1;
  off_t backing_used = 0, backing_size = 0, exports_used = 0;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUdeviceptr, size_t> reservations, pinned;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
};

inline Machine* machine = nullptr;  // never destroyed: CUDA is called until the process ends
[[gnu::tls_model("initial-exec")]] inline thread_local Thread* thread_state = nullptr;
inline pthread_key_t thread_exit_key;

inline Thread& this_thread() {
  if (!thread_state) [[unlikely]] {
    std::lock_guard guard{machine->lock};
    machine->threads.insert(thread_state = new Thread);
    pthread_setspecific(thread_exit_key, thread_state);
  }
  return *thread_state;
}

}  // namespace simcuda
