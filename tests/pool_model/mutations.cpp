// Each mutation leaves the core with one bug, which the model must then find.
#include "gpu.hpp"

namespace model {

bool mutate(rmm_ext::Driver& table, const std::string& mutation) {
  static rmm_ext::Driver sound;
  sound = table;
  if (mutation == "no-stream-wait") {
    table.stream_wait_event.address = [](CUstream, CUevent, unsigned) {
      ++gpu->stream_waits;
      return CUDA_SUCCESS;
    };
  } else if (mutation == "unmap-at-move") {
    // The old address goes as soon as the new one is there. The pool's own unmap comes too late.
    table.map.address = [](CUdeviceptr address, size_t bytes, size_t offset, Memory::Handle handle,
                           unsigned long long flags) {
      for (const CUdeviceptr old : gpu->memory.addresses_of(handle)) {
        gpu->memory.unmap(old, bytes);
        gpu->memory.map(old, bytes, handle);
      }
      return sound.map(address, bytes, offset, handle, flags);
    };
  } else if (mutation == "no-wait-before-unmap") {
    table.context_synchronize.address = [] { return ++gpu->device_waits, CUDA_SUCCESS; };
  } else if (mutation == "fence-one-stream") {
    if (sound.context_record_event)
      table.context_record_event.address = [](CUcontext, CUevent event) {
        return sound.event_record(event, CU_STREAM_LEGACY);
      };
  } else if (mutation == "handles-as-stream-ids") {
    table.stream_id.address = [](CUstream stream, unsigned long long* id) {
      *id = reinterpret_cast<std::uintptr_t>(stream);
      return CUDA_SUCCESS;
    };
  } else if (mutation == "no-release") {
    table.release.address = [](Memory::Handle) { return CUDA_SUCCESS; };
  } else if (mutation == "no-restore") {
    table.copy_to_device.address = [](CUdeviceptr, const void*, size_t, CUstream) {
      return CUDA_SUCCESS;
    };
  } else if (mutation == "save-too-little") {
    table.copy_to_host.address = [](void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
      return sound.copy_to_host(to, from, bytes - 512, stream);
    };
  } else if (mutation == "keep-the-copy") {
    table.host_free.address = [](void*) { return CUDA_SUCCESS; };
  } else {
    return false;
  }
  return true;
}

}  // namespace model
