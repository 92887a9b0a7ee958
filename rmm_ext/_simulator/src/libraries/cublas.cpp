// cuBLAS: each product is one piece of work on the handle's stream, and computes nothing.
// Arguments that are not read are not declared.
#include <cuda_runtime_api.h>

namespace {

struct BlasHandle {
  cudaStream_t stream = nullptr;
  int math_mode = 0, pointer_mode = 0;
};

constexpr int blas_success = 0, blas_execution_failed = 13;

int launch_product(cudaStream_t stream) {
  return cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, stream) ? blas_execution_failed
                                                               : blas_success;
}

}  // namespace

extern "C" {

#define CREATES(name)      \
  int name(void** out) {   \
    *out = new BlasHandle; \
    return blas_success;   \
  }
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)

#define DESTROYS(name)                       \
  int name(void* handle) {                   \
    delete static_cast<BlasHandle*>(handle); \
    return blas_success;                     \
  }
DESTROYS(cublasDestroy_v2)
DESTROYS(cublasLtDestroy)
DESTROYS(cublasLtMatmulDescDestroy)
DESTROYS(cublasLtMatmulPreferenceDestroy)
DESTROYS(cublasLtMatrixLayoutDestroy)

#define PROPERTY(setter, getter, member)                          \
  int setter(void* handle, decltype(BlasHandle::member) value) {  \
    static_cast<BlasHandle*>(handle)->member = value;             \
    return blas_success;                                          \
  }                                                               \
  int getter(void* handle, decltype(BlasHandle::member)* value) { \
    *value = static_cast<BlasHandle*>(handle)->member;            \
    return blas_success;                                          \
  }
PROPERTY(cublasSetStream_v2, cublasGetStream_v2, stream)
PROPERTY(cublasSetMathMode, cublasGetMathMode, math_mode)
PROPERTY(cublasSetPointerMode_v2, cublasGetPointerMode_v2, pointer_mode)

#define IGNORED(name) \
  int name() { return blas_success; }
IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasSetSmCountTarget)
IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatrixLayoutSetAttribute)

#define PRODUCT(name) \
  int name(void* handle) { return launch_product(static_cast<BlasHandle*>(handle)->stream); }
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)
PRODUCT(cublasDotEx)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, cudaStream_t stream) {
  return launch_product(stream);
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return blas_success;
}

}  // extern "C"
