// Streams.
#include "model/calls.hpp"
#include "model/events.hpp"

using namespace simcuda;

namespace {

void queue_callback(Stream& stream, std::function<void()> callback) {
  enqueue(stream, [callback](Stream&) { this_thread().callbacks.push_back(callback); });
}

}  // namespace

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return driver_call<with_context>(__func__, [&] { *stream = create_stream(flags, 0); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  return driver_call<with_context>(__func__, [&] { *stream = create_stream(flags, priority); });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return runtime_call<with_context>(__func__, [&] { *stream = create_stream(0, 0); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return runtime_call<with_context>(__func__, [&] { *stream = create_stream(flags, 0); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return runtime_call<with_context>(__func__, [&] { *stream = create_stream(flags, priority); });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return driver_call(__func__, [&] { destroy_stream(stream); });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call(__func__, [&] { destroy_stream(stream); });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return driver_call<unlocked | not_sticky>(__func__,
                                            [&] { *id = uncaptured(stream_of(stream)).id; });
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return runtime_call<unlocked | not_sticky>(__func__,
                                             [&] { *id = uncaptured(runtime_stream(stream)).id; });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return driver_call<unlocked | not_sticky>(
      __func__, [&] { *context = handle_of(stream_of(stream).device); });
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* context, CUgreenCtx* green) {
  if (green) *green = nullptr;
  return cuStreamGetCtx(stream, context);
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  return driver_call(__func__, [&] { *device = uncaptured(stream_of(stream)).device->index; });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  return runtime_call(__func__,
                      [&] { *device = uncaptured(runtime_stream(stream)).device->index; });
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  return driver_call(__func__,
                     [&] { *flags = !stream_of(stream).blocking && !is_default(stream); });
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return runtime_call(__func__,
                      [&] { *flags = !runtime_stream(stream).blocking && !is_default(stream); });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return runtime_call(__func__, [&] { *priority = runtime_stream(stream).priority; });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call(__func__, [&] {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return driver_call(__func__, [&] { return progress(observed_work(stream_of(stream))); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call(__func__, [&] { return progress(observed_work(runtime_stream(stream))); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return driver_call(__func__, [&] { synchronize(stream_of(stream)); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call(__func__, [&] {
    synchronize(runtime_stream(stream));
    Launched& launched = this_thread().launched;
    launched.awaited |= launched.stream == runtime_stream(stream).id;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return driver_call(__func__, [&] { wait(stream_of(stream), event_of(event), flags); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return runtime_call(__func__, [&] { wait(runtime_stream(stream), event_of(event), flags); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return driver_call(__func__, [&] { queue_callback(stream_of(stream), [=] { function(data); }); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return runtime_call(__func__,
                      [&] { queue_callback(runtime_stream(stream), [=] { function(data); }); });
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void* data, unsigned) {
  return driver_call(__func__, [&] {
    require_not_capturing(stream_of(stream));
    queue_callback(stream_of(stream), [=] { function(stream, CUDA_SUCCESS, data); });
  });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data,
                                  unsigned) {
  return runtime_call(__func__, [&] {
    require_not_capturing(runtime_stream(stream));
    queue_callback(runtime_stream(stream), [=] { function(stream, cudaSuccess, data); });
  });
}

}  // extern "C"
