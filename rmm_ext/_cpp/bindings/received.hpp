// A tensor from another process, for a receiver whose allocator knows nothing of it.
#pragma once

#include <cstring>
#include <string>

#include "driver/context.hpp"
#include "ipc/ipc.h"

namespace rmm_ext {

inline void* open_received(const std::string& bytes, int device) {
  rmm_ext_ipc_handle handle;
  if (bytes.size() != sizeof handle)
    throw std::runtime_error("This CUDA tensor was sent by another release of rmm_ext.");
  std::memcpy(&handle, bytes.data(), sizeof handle);
  // Such an allocator does not say when it enables peer access.
  for (int peer = 0; peer < device_count(); ++peer)
    if (peer != device && can_access_peer(peer, device))
      rmm_ext_ipc_grant_peer_access(peer, device);
  return rmm_ext_ipc_open(&handle, device);
}

// Whether the sender may now use the memory again.
inline bool close_received(void* ptr, int device) noexcept try {
  if (in_forked_child()) return false;
  const DriverScope scope(device);
  driver().context_synchronize.checked(device);
  rmm_ext_ipc_close(ptr);
  return true;
} catch (const std::exception& error) {
  warn(error, "Memory received from another process stays mapped.");
  return false;
}

}  // namespace rmm_ext
