// With SIMCUDA_COMPUTE, Python computes each op as it is queued. A graph's ops are computed as it
// is launched, after the machine's lock is released, since they need Python's.
#pragma once

#include "model/streams.hpp"

namespace simcuda {

// Otherwise larger copies and fills are checked but not made, so big models cost no host memory.
constexpr size_t largest_real_copy = 8 << 20;

struct Computations {
  int (*replay)(long number) = nullptr;  // gives 0 if it succeeded
  std::vector<long> discarded;           // no graph holds these any more
};

inline Computations& computations() {
  static auto* all = new Computations;
  return *all;
}

// Makes a copy or fill, in its turn among a graph's computations.
template <class Write>
void write_bytes(size_t bytes, Write write) {
  const Settings& settings = *machine->settings;
  if (!settings.compute && (bytes > largest_real_copy || !settings.copies)) return;
  auto& pending = this_thread().pending_writes;
  if (pending.empty()) return write();
  pending.push_back(write);
}

// Queues an op. Returns 0 if it is to be computed now, or else the number it is replayed by.
inline long enqueue_computation(Stream& stream) {
  if (!stream.capture) {
    enqueue(stream);
    return 0;
  }
  std::shared_ptr<long> number{new long(++machine->last_id), [](long* unused) {
                                 computations().discarded.push_back(*unused);
                                 delete unused;
                               }};
  enqueue(stream, [number](Stream&) {
    this_thread().pending_writes.push_back([number = *number] {
      if (computations().replay(number)) refuse(CUDA_ERROR_LAUNCH_FAILED);
    });
  });
  return *number;
}

// Call without the machine's lock.
inline void launch_and_compute(auto launch) {
  try {
    std::lock_guard guard{machine->lock};
    launch();
  } catch (const Failure&) {
    this_thread().pending_writes.clear();
    throw;
  }
  for (auto& write : std::exchange(this_thread().pending_writes, {})) write();
}

}  // namespace simcuda
