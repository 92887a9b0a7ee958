// Events.
#include "model/events.hpp"

#include "model/calls.hpp"

using namespace simcuda;

extern "C" {

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return driver_call<with_context>(__func__, [&] { *event = create_event(flags); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return runtime_call<with_context>(__func__, [&] { *event = create_event(0); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call<with_context>(__func__, [&] { *event = create_event(flags); });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return driver_call(__func__, [&] { destroy(event_of(event)); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call(__func__, [&] { destroy(event_of(event)); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return driver_call(__func__, [&] { record(event_of(event), stream_of(stream), 0); });
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return driver_call(__func__, [&] { record(event_of(event), stream_of(stream), flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call(__func__, [&] { record(event_of(event), runtime_stream(stream), 0); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return runtime_call(__func__, [&] { record(event_of(event), runtime_stream(stream), flags); });
}

CUresult cuEventQuery(CUevent event) {
  return driver_call(__func__, [&] { return progress(observed_work(event_of(event))); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call(__func__, [&] { return progress(observed_work(event_of(event))); });
}

CUresult cuEventSynchronize(CUevent event) {
  return driver_call(__func__, [&] { synchronize(event_of(event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call(__func__, [&] { synchronize(event_of(event)); });
}

CUresult cuEventElapsedTime(float* elapsed, CUevent start, CUevent end) {
  return driver_call(__func__,
                     [&] { *elapsed = elapsed_milliseconds(event_of(start), event_of(end)); });
}

cudaError_t cudaEventElapsedTime(float* elapsed, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call(__func__,
                      [&] { *elapsed = elapsed_milliseconds(event_of(start), event_of(end)); });
}

}  // extern "C"
