// Versions, errors, and finding driver functions by name.
#include <dlfcn.h>

#include "model/calls.hpp"

using namespace simcuda;

namespace {

const char* status_name(CUresult status) {
#define NAME(status) \
  case status:       \
    return #status;
  switch (status) {
    NAME(CUDA_SUCCESS)
    NAME(CUDA_ERROR_INVALID_VALUE)
    NAME(CUDA_ERROR_OUT_OF_MEMORY)
    NAME(CUDA_ERROR_NOT_INITIALIZED)
    NAME(CUDA_ERROR_DEINITIALIZED)
    NAME(CUDA_ERROR_NO_DEVICE)
    NAME(CUDA_ERROR_INVALID_DEVICE)
    NAME(CUDA_ERROR_INVALID_CONTEXT)
    NAME(CUDA_ERROR_ECC_UNCORRECTABLE)
    NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
    NAME(CUDA_ERROR_OPERATING_SYSTEM)
    NAME(CUDA_ERROR_INVALID_HANDLE)
    NAME(CUDA_ERROR_ILLEGAL_STATE)
    NAME(CUDA_ERROR_NOT_FOUND)
    NAME(CUDA_ERROR_NOT_READY)
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    NAME(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
    NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED)
    NAME(CUDA_ERROR_ASSERT)
    NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
    NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
    NAME(CUDA_ERROR_LAUNCH_FAILED)
    NAME(CUDA_ERROR_NOT_PERMITTED)
    NAME(CUDA_ERROR_NOT_SUPPORTED)
    NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE)
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
    NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    NAME(CUDA_ERROR_CAPTURED_EVENT)
    NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
    NAME(CUDA_ERROR_UNKNOWN)
    default:
      return nullptr;
  }
#undef NAME
}

// "CUDA_ERROR_OUT_OF_MEMORY" reads "out of memory".
const char* status_text(CUresult status) {
  static auto* texts = new std::map<CUresult, std::string>;
  const char* name = status_name(status);
  if (!name) return nullptr;
  if (status == CUDA_SUCCESS) return "no error";
  std::lock_guard guard{machine->lock};
  auto [entry, added] = texts->try_emplace(status, name + sizeof "CUDA_ERROR");
  for (char& letter : entry->second) {
    if (added) letter = letter == '_' ? ' ' : tolower(letter);
  }
  return entry->second.c_str();
}

// The exported names that a caller may mean who asks for `name` as of a CUDA version.
std::vector<std::string> exported_names(const std::string& name, int version) {
  // These gained an argument in a version that callers may predate.
  static constexpr std::pair<const char*, int> second_versions[] = {
      {"cuGetProcAddress", 12000},
      {"cuStreamGetCtx", 12050},
      {"cuCtxGetDevice", 13000},
      {"cuCtxSynchronize", 13000},
  };
  for (auto [changed, since] : second_versions) {
    if (name == changed) return {version < since ? name : name + "_v2"};
  }
  if (name == "cuStreamGetCaptureInfo" && version >= 12030) return {name + "_v3"};
  return {name + "_v2", name};
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// A function that is not modelled is found, and fails when called.
void* find_function(const std::string& name, int version) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  for (const auto& exported : exported_names(name, version)) {
    if (void* function = dlsym(self, exported.c_str())) return function;
  }
  bool withheld = name == "cuCtxRecordEvent" || name == "cuCtxWaitEvent";
  return withheld ? nullptr : reinterpret_cast<void*>(unsupported);
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) {
  return driver_call<before_init>(__func__, [&] {
    require(!flags, "the flags must be zero");
    return initialize();
  });
}

CUresult cuDriverGetVersion(int* version) {
  return driver_call<before_init>(__func__, [&] { *version = driver_version(); });
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  return (*name = status_name(status)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  return (*text = status_text(status)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaPeekAtLastError() {
  int sticky = machine->faults.sticky;
  return cudaError_t(sticky ? sticky : this_thread().last_error);
}

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  this_thread().last_error = cudaSuccess;
  return error;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t) {
  return (*function = find_function(name, version)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t,
                             CUdriverProcAddressQueryResult* result) {
  *function = find_function(name, version);
  if (result) {
    *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = find_function(name, version);  // outside the lock: the loader has one of its own
  if (result)
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return runtime_call<not_sticky>(__func__, [] {});
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}

}  // extern "C"
