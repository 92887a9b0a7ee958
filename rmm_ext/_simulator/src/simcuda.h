// What a test can ask of the simulated GPUs. inspection.py documents each function.
// Devices are numbered as CUDA numbers them in this process.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

unsigned long simcuda_contexts(void);  // a bit for each device
size_t simcuda_used(int device);
size_t simcuda_peak(int device);
void simcuda_take(int device, long bytes);
size_t simcuda_host_used(void);

int simcuda_owner(const void* pointer);
size_t simcuda_on_host(const void* pointer, size_t bytes);
int simcuda_is_managed(const void* pointer);
int simcuda_can_access(const void* pointer, int device);
int simcuda_cpu_can_access(const void* pointer, size_t bytes);
int simcuda_numa_node(const void* pointer);
long simcuda_physical(const void* pointer);

// Variables, so that a caller can read them around each of PyTorch's ops at little cost.
extern long simcuda_launches;  // of kernels and graphs
extern long simcuda_copies_to_host;

long simcuda_calls(const char* function);
long simcuda_driver_calls(void);
long simcuda_memory_calls(void);
double simcuda_memory_seconds(void);
long simcuda_host_waits(void);
long simcuda_live_events(void);
long simcuda_live_streams(void);
long simcuda_mappings(void);
size_t simcuda_reserved_addresses(void);

// Streams are CUstream handles. Work that cannot be queued gets the number -1.
long simcuda_enqueue(void* stream);
long simcuda_enqueue_access(void* stream, const void* pointer, size_t bytes);
int simcuda_ordered(void* first, long work, void* second);
int simcuda_finished(long work);
void simcuda_finish(void);
void simcuda_finish_stream(void* stream);

// Called before and after one of PyTorch's ops. For each tensor, `words` has its address, the bytes
// of its innermost run, whether it is written, its number of axes, and each axis's count and
// stride.
void simcuda_begin_op(void);
void simcuda_declare(const char* name, int device, void* stream, double seconds, const long* words,
                     size_t count);

// Modelled nanoseconds, or -1 without a clock.
long simcuda_clock(void);
long simcuda_stream_clock(void* stream);
void simcuda_occupy(void* stream, long host_nanoseconds, long gpu_nanoseconds);

// A listener hears of all work and waits, under the simulator's lock, so it must not call CUDA.
enum simcuda_deed_kind {
  SIMCUDA_WORK,
  SIMCUDA_RECORD,
  SIMCUDA_WAIT,  // a stream waits for a record; in the others, the host waits
  SIMCUDA_AWAIT_RECORD,
  SIMCUDA_AWAIT_STREAM,
  SIMCUDA_AWAIT_DEVICE,
};
struct simcuda_deed {
  enum simcuda_deed_kind kind;
  void* stream;
  long record;  // each recording of an event has a number of its own
  long host_nanoseconds, gpu_nanoseconds;
};
typedef void (*simcuda_listener)(const struct simcuda_deed*);
void simcuda_listen(simcuda_listener listener);

void simcuda_fail(const char* function, long nth, int status, long times);
long simcuda_clear_failures(void);
void simcuda_sticky_error(int status);

long simcuda_violations(void);
void simcuda_expect_violations(int expected);
const char* simcuda_expected_violations(void);

#ifdef __cplusplus
}
#endif
