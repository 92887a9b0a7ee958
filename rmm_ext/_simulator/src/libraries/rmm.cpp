// librmm has its own static copy of the CUDA runtime, which preloading cannot reach. These stand
// in for its exported functions that only wrap a runtime call. Its pools and adaptors run as
// they are, though the events that they record never arrive here.
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <dlfcn.h>

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

namespace librmm {

inline void check(cudaError_t status) {
  if (status) throw std::runtime_error{"CUDA error " + std::to_string(status) + " in librmm"};
}

// Throws the class that RMM would. It is looked up, since librmm is loaded after this library.
[[noreturn]] inline void throw_allocation_error(const std::string& prefix, cudaError_t status,
                                                size_t bytes) {
  cudaGetLastError();
  bool exhausted = status == cudaErrorMemoryAllocation;
  std::string type = "N3rmm" + prefix + (exhausted ? "13out_of_memory" : "9bad_alloc");
  std::string text = "CUDA error (failed to allocate " + std::to_string(bytes) + " bytes): " +
                     (exhausted ? "out of memory" : "status " + std::to_string(status));
  void* library = dlopen("librmm.so", RTLD_LAZY | RTLD_NOLOAD);
  auto find = [&](const std::string& name) { return dlsym(library, name.c_str()); };
  auto construct = reinterpret_cast<void (*)(void*, const char*)>(find("_Z" + type + "C1EPKc"));
  auto destroy = reinterpret_cast<void (*)(void*)>(find("_Z" + type + "D1Ev"));
  auto* type_info = static_cast<std::type_info*>(find("_ZTI" + type + "E"));
  if (!construct || !destroy || !type_info) throw std::bad_alloc{};
  void* error = abi::__cxa_allocate_exception(sizeof(std::bad_alloc) + sizeof(std::string));
  construct(error, text.c_str());
  abi::__cxa_throw(error, type_info, destroy);
}

inline void* allocate(const char* prefix, size_t bytes, bool managed) {
  void* start = nullptr;
  if (!bytes) return start;
  cudaError_t status =
      managed ? cudaMallocManaged(&start, bytes, cudaMemAttachGlobal) : cudaMalloc(&start, bytes);
  if (status) throw_allocation_error(prefix, status, bytes);
  return start;
}

inline int ask(cudaError_t (*function)(int*)) {
  int value = -1;
  function(&value);
  return value;
}

inline std::pair<size_t, size_t> available_memory() {
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  return {free, total};
}

// The members of RMM's classes, as its headers lay them out.
struct DeviceGuard {
  int previous;
  bool needs_reset;
};
struct Buffer {
  void* data;
  size_t size, alignment, capacity;
  cudaStream_t stream;
};
using OwnedStream = std::unique_ptr<cudaStream_t, std::function<void(cudaStream_t*)>>;

inline void enter_device(DeviceGuard* guard, int device) {
  int previous = ask(cudaGetDevice);
  *guard = {previous, device >= 0 && device != previous};
  if (guard->needs_reset) cudaSetDevice(device);
}

inline void leave_device(DeviceGuard* guard) {
  if (guard->needs_reset) cudaSetDevice(guard->previous);
}

inline void make_stream(OwnedStream* self, unsigned flags) {
  auto stream = std::make_unique<cudaStream_t>();
  check(cudaStreamCreateWithFlags(stream.get(), flags));
  new (self) OwnedStream{stream.release(), [](cudaStream_t* owned) {
                           cudaStreamDestroy(*owned);
                           delete owned;
                         }};
}

inline void fill_buffer(Buffer* self, const void* from, size_t bytes) {
  if (bytes) check(cudaMemcpyAsync(self->data, from, bytes, cudaMemcpyDefault, self->stream));
}

#define REPLACE(symbol, name, parameters, ...)             \
  auto name parameters->decltype(__VA_ARGS__) asm(symbol); \
  auto name parameters->decltype(__VA_ARGS__) { return __VA_ARGS__; }

#define RESOURCE(prefix, name, type, managed)                                                  \
  REPLACE("_ZN3rmm" prefix "2mr" type "8allocateEN4cuda3__410stream_refEmm", name##_allocate,  \
          (void*, cudaStream_t, size_t bytes), allocate(prefix, bytes, managed))               \
  REPLACE("_ZN3rmm" prefix "2mr" type "13allocate_syncEmm", name##_allocate_sync,              \
          (void*, size_t bytes), allocate(prefix, bytes, managed))                             \
  REPLACE("_ZN3rmm" prefix "2mr" type "10deallocateEN4cuda3__410stream_refEPvmm", name##_free, \
          (void*, cudaStream_t, void* start), void(cudaFree(start)))                           \
  REPLACE("_ZN3rmm" prefix "2mr" type "15deallocate_syncEPvmm", name##_free_sync,              \
          (void*, void* start), void(cudaFree(start)))

// `prefix` is the mangled name of a release's inline namespace.
#define RELEASE(release, prefix)                                                                  \
  namespace release {                                                                             \
  RESOURCE(prefix, plain, "20cuda_memory_resource", false)                                        \
  RESOURCE(prefix, managed, "23managed_memory_resource", true)                                    \
  REPLACE("_ZN3rmm" prefix "23get_current_cuda_deviceEv", device, (), ask(cudaGetDevice))         \
  REPLACE("_ZN3rmm" prefix "20get_num_cuda_devicesEv", count, (), ask(cudaGetDeviceCount))        \
  REPLACE("_ZN3rmm" prefix "23available_device_memoryEv", available, (), available_memory())      \
  REPLACE("_ZN3rmm" prefix "20cuda_set_device_raiiC1ENS0_14cuda_device_idE", enter,               \
          (DeviceGuard * self, int index), enter_device(self, index))                             \
  REPLACE("_ZN3rmm" prefix "20cuda_set_device_raiiD1Ev", leave, (DeviceGuard * self),             \
          leave_device(self))                                                                     \
  REPLACE("_ZN3rmm" prefix "11cuda_streamC1ENS1_5flagsE", create_stream,                          \
          (OwnedStream * self, unsigned flags), make_stream(self, flags))                         \
  REPLACE("_ZNK3rmm" prefix "11cuda_stream11synchronizeEv", wait_for_owned, (OwnedStream * self), \
          check(cudaStreamSynchronize(**self)))                                                   \
  REPLACE("_ZNK3rmm" prefix "16cuda_stream_view11synchronizeEv", wait_for_view,                   \
          (cudaStream_t * self), check(cudaStreamSynchronize(*self)))                             \
  REPLACE("_ZN3rmm" prefix "13device_buffer10copy_asyncEPKvm", copy_in,                           \
          (Buffer * self, const void* from, size_t bytes), fill_buffer(self, from, bytes))        \
  REPLACE("_ZN3rmm" prefix "6detail12memcpy_asyncEPvPKvmN4cuda3__410stream_refE", copy,           \
          (void* to, const void* from, size_t bytes, cudaStream_t stream),                        \
          cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream))                            \
  }

RELEASE(v26_8, "9_RMM_26_8")
RELEASE(v26_10, "10_RMM_26_10")

}  // namespace librmm
