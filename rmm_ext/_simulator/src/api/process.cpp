// The life of the process and its threads: loading, forks and thread exits.
#include "model/streams.hpp"

namespace simcuda {
namespace {

void end_thread(void* state) {
  std::lock_guard guard{machine->lock};
  std::unique_ptr<Thread> thread{static_cast<Thread*>(state)};
  for (int i = 0; i < max_functions; ++i) machine->calls_of_ended_threads[i] += thread->calls[i];
  for (auto& [device, stream] : thread->default_streams) leave_capture(*stream);
  for (auto& capture : machine->captures) {
    if (capture->thread == thread.get()) capture->thread = nullptr;
  }
  machine->threads.erase(thread.get());
  thread_state = nullptr;
}

void after_fork_in_child() {
  new (&machine->lock) std::recursive_mutex;
  if (machine->ready.exchange(false)) machine->init_status = CUDA_ERROR_NOT_INITIALIZED;
}

[[gnu::constructor]] void load() {
  machine = new Machine;
  pthread_key_create(&thread_exit_key, end_thread);
  pthread_atfork([] { machine->lock.lock(); }, [] { machine->lock.unlock(); }, after_fork_in_child);
}

}  // namespace
}  // namespace simcuda
