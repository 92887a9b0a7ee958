// What happens to device memory, for PyTorch's history, the recorder and profilers.
#pragma once

#include "device/request.hpp"

namespace rmm_ext {

struct Stack;

struct Event {
  enum class Kind : std::uint8_t {
    allocated,
    freed,  // and no recorded stream still uses it
    out_of_memory,
    page_mapped,
    page_unmapped,
    segment_taken,  // by a private pool
    segment_returned,
    segment_paused,
    segment_resumed,
  };

  Kind kind;
  void* ptr;
  Request request;                  // with the bytes that it takes
  std::size_t requested_bytes = 0;  // before rounding, for PyTorch's blocks
  // A block: it lies in one of our pools, and not in a private pool's segment. A segment: it was
  // cut out of a pool's pages. A page: it joins its neighbours, and is no segment of its own.
  bool paged = true;
  int device = -1;
  std::size_t held_bytes = 0;  // on the whole device, after the event
  // Of an allocation that was sampled, or of a failure. A listener may keep it.
  std::shared_ptr<const Stack> stack{};
  std::size_t sampled_bytes = 0;  // the live bytes that it stands for until it is freed
};

// Hears each device's events in order, on the allocating threads, once the device's lock has been
// released. It must not throw, allocate or free device memory, or take the GIL.
using Listener = void (*)(const Event&) noexcept;

void add_listener(Listener listener);     // harmless if it listens already
void remove_listener(Listener listener);  // a call already under way may still finish
void announce(const Event& event) noexcept;

inline std::atomic<int> listener_count{0};
inline bool anyone_listens() noexcept { return listener_count.load(std::memory_order_relaxed); }

}  // namespace rmm_ext
