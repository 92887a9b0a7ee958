// What python/simcuda/computing needs of the library.
#include "model/computing.hpp"

#include "model/calls.hpp"

using namespace simcuda;

extern "C" {

// Gives the number of enqueue_computation, or a CUresult with its sign changed.
long simcuda_enqueue_computation(CUstream stream) {
  long number = 0;
  CUresult status =
      driver_call("a computed op", [&] { number = enqueue_computation(runtime_stream(stream)); });
  return status ? -long(status) : number;
}

void simcuda_replay_computations_with(int (*replay)(long)) { computations().replay = replay; }

// The number of a computation whose graphs have all been destroyed, or 0.
long simcuda_discarded_computation() {
  std::lock_guard guard{machine->lock};
  auto& discarded = computations().discarded;
  if (discarded.empty()) return 0;
  long number = discarded.back();
  discarded.pop_back();
  return number;
}

// Whether this thread's kernels may be launched although they compute nothing.
void simcuda_allow_kernels(int allowed) { this_thread().kernels_allowed = allowed; }

}  // extern "C"
