// Copies and fills.
#include "model/calls.hpp"
#include "model/memory/access.hpp"

using namespace simcuda;

namespace {

void copy_by_kind(Stream& stream, void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  bool both = kind == cudaMemcpyDeviceToDevice;
  copy(stream, address_of(to), both || kind == cudaMemcpyHostToDevice, address_of(from),
       both || kind == cudaMemcpyDeviceToHost, bytes);
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call<with_context>(
      __func__, [&] { copy_by_kind(stream_of(stream), to, from, bytes, kind); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return runtime_call<with_context>(
      __func__, [&] { synchronously([&](Stream& s) { copy_by_kind(s, to, from, bytes, kind); }); });
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return runtime_call<with_context>(__func__, [&] {
    for (size_t row = 0; row < height; ++row) {
      copy_by_kind(stream_of(stream), static_cast<char*>(to) + row * to_pitch,
                   static_cast<const char*>(from) + row * from_pitch, width, kind);
    }
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream) {
  return runtime_call<with_context>(__func__, [&] {
    copy_peer(stream_of(stream), address_of(to), retain_for_runtime(device_at(to_device)),
              address_of(from), retain_for_runtime(device_at(from_device)), bytes);
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream) {
  return driver_call<with_context>(__func__, [&] {
    copy_peer(stream_of(stream), to, context_of(to_context), from, context_of(from_context), bytes);
  });
}

#if CUDA_VERSION >= 13000
// The attributes only let the driver read a source sooner than the stream's order would.
CUresult cuMemcpyBatchAsync_v2(CUdeviceptr* to, CUdeviceptr* from, size_t* bytes, size_t count,
                               CUmemcpyAttributes*, size_t*, size_t, CUstream stream) {
  return driver_call<with_context>(__func__, [&] {
    for (size_t i = 0; i < count; ++i) {
      copy(stream_of(stream), to[i], false, from[i], false, bytes[i]);
    }
  });
}
#endif

// The driver has a pair of functions for each direction.
#define DRIVER_COPY(name, async_name, To, to_device, From, from_device)                           \
  CUresult name(To to, From from, size_t bytes) {                                                 \
    return driver_call<with_context>(__func__, [&] {                                              \
      synchronously([&](Stream& stream) {                                                         \
        copy(stream, CUdeviceptr(to), to_device, CUdeviceptr(from), from_device, bytes);          \
      });                                                                                         \
    });                                                                                           \
  }                                                                                               \
  CUresult async_name(To to, From from, size_t bytes, CUstream stream) {                          \
    return driver_call<with_context>(__func__, [&] {                                              \
      copy(stream_of(stream), CUdeviceptr(to), to_device, CUdeviceptr(from), from_device, bytes); \
    });                                                                                           \
  }
DRIVER_COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, false, CUdeviceptr, false)
DRIVER_COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, CUdeviceptr, true, const void*, false)
DRIVER_COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, void*, false, CUdeviceptr, true)
DRIVER_COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, CUdeviceptr, true, CUdeviceptr, true)
#undef DRIVER_COPY

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return runtime_call<with_context>(
      __func__, [&] { fill(stream_of(stream), address_of(to), char(value), bytes); });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return driver_call<with_context>(__func__, [&] { fill(stream_of(stream), to, value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return driver_call<with_context>(__func__, [&] { fill(stream_of(stream), to, value, count); });
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t count) {
  return cuMemsetD8Async(to, value, count, nullptr);
}

CUresult cuMemsetD32_v2(CUdeviceptr to, unsigned value, size_t count) {
  return cuMemsetD32Async(to, value, count, nullptr);
}

}  // extern "C"
