#include "driver/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace rmm_ext {

std::atomic<bool> forked{false};

namespace {

std::atomic<const Driver*> loaded{nullptr};

std::string describe(const Driver& table, CUresult status) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (table.error_name(status, &name) || table.error_string(status, &text) || !name || !text)
    return "CUDA error " + std::to_string(status);
  return std::string(name) + " (" + text + ")";
}

[[noreturn]] void throw_no_gpu() {
  std::string cure = "Check that nvidia-smi lists one, and in a container that GPUs are passed in.";
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"))
    cure = std::string("CUDA_VISIBLE_DEVICES is '") + visible + "': unset it or name a GPU there.";
  throw CudaError(CUDA_ERROR_NO_DEVICE, -1, "rmm_ext found no GPU. " + cure);
}

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library)
    throw CudaError(CUDA_ERROR_NO_DEVICE, -1,
                    std::string("rmm_ext needs a GPU and the NVIDIA driver, which is missing (") +
                        dlerror() +
                        "). Install the driver, or start the container with its GPUs passed in.");
  Driver table;
#define RMM_EXT_LOAD(member, symbol, ...) \
  table.member.address = reinterpret_cast<CUresult (*)(__VA_ARGS__)>(dlsym(library, symbol));
  RMM_EXT_DRIVER_FUNCTIONS(RMM_EXT_LOAD)
#undef RMM_EXT_LOAD

  int devices = 0;
  CUresult status = table.init(0u);
  if (!status) status = table.device_count(&devices);
  if (status == CUDA_ERROR_NO_DEVICE || (!status && devices == 0)) throw_no_gpu();
  if (status == CUDA_ERROR_NOT_INITIALIZED) throw_forked();  // another library's parent used CUDA
  if (status)
    throw CudaError(status, -1,
                    "The NVIDIA driver did not start: " + describe(table, status) +
                        ". Check the GPU and its driver with nvidia-smi.");
  return table;
}

bool is_sticky(CUresult status) {
  constexpr int contained = 226, tensor_memory_leak = 721;  // not in all CUDA 12 headers
  return status == CUDA_ERROR_ECC_UNCORRECTABLE || status == CUDA_ERROR_NVLINK_UNCORRECTABLE ||
         status == contained || status == CUDA_ERROR_ILLEGAL_ADDRESS ||
         status == CUDA_ERROR_LAUNCH_TIMEOUT || status == CUDA_ERROR_ASSERT ||
         (status >= CUDA_ERROR_HARDWARE_STACK_ERROR && status <= CUDA_ERROR_LAUNCH_FAILED) ||
         status == tensor_memory_leak;
}

}  // namespace

const Driver& driver() {
  refuse_if_forked();
  if (const Driver* table = loaded.load(std::memory_order_acquire)) return *table;
  static const Driver table = load();  // tried again after a failure
  use_driver(table);
  return table;
}

bool driver_loaded() noexcept { return loaded.load() != nullptr; }

void use_driver(const Driver& table) {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked = true; }); });
  loaded.store(&table, std::memory_order_release);
}

void throw_cuda_error(CUresult status, const char* call, int device) {
  std::string message = std::string("rmm_ext: ") + call + " failed";
  if (device >= 0) message += " on GPU " + std::to_string(device);
  message += ": " + describe(driver(), status) + ".";
  if (is_sticky(status))
    message +=
        " An earlier kernel failed, and the process must be restarted;"
        " CUDA_LAUNCH_BLOCKING=1 shows which.";
  if (status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    message +=
        " The pool had to wait for the whole GPU while another library was capturing a CUDA graph."
        " End that capture before memory is given back, and leave the pool room to grow.";
  throw CudaError(status, device, message);
}

void throw_forked() {
  throw CudaError(CUDA_ERROR_NOT_INITIALIZED, -1,
                  "rmm_ext cannot use CUDA in a forked child of a process that already has. "
                  "Start the child with the 'spawn' method, or keep its work on the CPU.");
}

void warn(const std::exception& error, const char* consequence) noexcept {
  auto* cuda = dynamic_cast<const CudaError*>(&error);
  if (cuda && cuda->status == CUDA_ERROR_DEINITIALIZED) return;
  // After a failed kernel every call fails alike; once is enough.
  static std::atomic<bool> reported_sticky{false};
  if (cuda && is_sticky(cuda->status) && reported_sticky.exchange(true)) return;
  std::fprintf(stderr, "%s %s\n", error.what(), consequence);
}

}  // namespace rmm_ext
