// Kernels and modules. Kernels are queued and never run, so a module's code is never read.
#include "model/calls.hpp"
#include "model/streams.hpp"

using namespace simcuda;

namespace {

constexpr int resident_blocks = 2, registers = 32, threads_per_block = 1024;

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
[[gnu::tls_model("initial-exec")]] constinit thread_local LaunchConfiguration pushed_launch{};

template <class Handle>
void give_code_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(machine);
}

// CUB refuses a version that it was not compiled for. PyTorch has no code for 8.9, which runs that
// of 8.6, and from 9.0 on it has code for each major version.
int compiled_for(int capability) {
  if (capability >= 90) return capability / 10 * 10;
  return capability > 86 ? 86 : capability;
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return runtime_call<with_context>(__func__, [&] { launch(stream_of(stream)); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return runtime_call<with_context>(__func__, [&] { launch(stream_of(config->stream)); });
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return driver_call<with_context>(__func__, [&] { launch(stream_of(stream)); });
}

CUresult cuLaunchCooperativeKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned,
                                   unsigned, unsigned, CUstream stream, void**) {
  return driver_call<with_context>(__func__, [&] { launch(stream_of(stream)); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return driver_call<with_context>(__func__, [&] { launch(stream_of(config->hStream)); });
}

// What nvcc turns kernel<<<...>>>() into; the toolkit's crt headers declare these.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  pushed_launch = {grid, block, bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes, void* stream) {
  *grid = pushed_launch.grid;
  *block = pushed_launch.block;
  *bytes = pushed_launch.shared_bytes;
  *static_cast<cudaStream_t*>(stream) = pushed_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, bytes, stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = threads_per_block;
  out->numRegs = registers;
  out->ptxVersion = out->binaryVersion = compiled_for(Settings{}.capability);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = resident_blocks;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = resident_blocks;
  return cudaSuccess;
}

CUresult cuModuleLoad(CUmodule* module, const char*) {
  return driver_call<with_context>(__func__, [&] { give_code_handle(module); });
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return driver_call<with_context>(__func__, [&] { give_code_handle(module); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return driver_call(__func__, [&] { give_code_handle(function); });
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = threads_per_block;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = registers;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = resident_blocks;
  return CUDA_SUCCESS;
}

// Triton's and torch's extensions link these, and load only if they are defined.
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_UNSUPPORTED_LIMIT; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_UNSUPPORTED_LIMIT; }
CUresult cuLinkCreate_v2(unsigned, CUjit_option*, void**, CUlinkState*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuLinkAddData_v2(CUlinkState, CUjitInputType, void*, size_t, const char*, unsigned,
                          CUjit_option*, void**) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuLinkComplete(CUlinkState, void**, size_t*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // extern "C"
