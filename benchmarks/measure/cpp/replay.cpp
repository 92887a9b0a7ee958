// Records, and allocates and frees through PyTorch's allocator interface, whichever allocator is
// behind it. Loaded with ctypes: each function returns a Status.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <future>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "recorder.hpp"

namespace {

enum Status { ok, out_of_memory, failed };

// Work is queued on blocks from this size up, so that a freed block is not idle at once.
constexpr int64_t worked_on_from = 256 << 10;

std::string last_error;
std::vector<c10::DataPtr>& blocks = *new std::vector<c10::DataPtr>;  // never freed: exit is abrupt
std::vector<c10::DataPtr>& background = *new std::vector<c10::DataPtr>;
std::vector<c10::cuda::CUDAStream> streams;
int current_stream = 0;
std::unordered_map<int32_t, cudaEvent_t> records;
Recorder& recorder = *new Recorder;

template <class Body>
Status guarded(Body body) {
  try {
    body();
    return ok;
  } catch (const c10::OutOfMemoryError&) {
    return out_of_memory;
  } catch (const std::bad_alloc&) {
    return out_of_memory;
  } catch (const std::exception& error) {
    last_error = error.what();
    return failed;
  }
}

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

c10::DataPtr take(size_t bytes) { return c10::cuda::CUDACachingAllocator::get()->allocate(bytes); }

// As in the workloads, a stream waits for the one that it takes over from.
void switch_to(int stream) {
  if (stream == current_stream) return;
  cudaEvent_t handover;
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&handover, cudaEventDisableTiming));
  C10_CUDA_CHECK(cudaEventRecord(handover, streams[current_stream]));
  C10_CUDA_CHECK(cudaStreamWaitEvent(streams[stream], handover, 0));
  C10_CUDA_CHECK(cudaEventDestroy(handover));
  c10::cuda::setCurrentCUDAStream(streams[current_stream = stream]);
}

void replay_other(const Event& event) {
  const cudaStream_t stream = streams[event.stream];
  switch (event.action) {
    case record:
      C10_CUDA_CHECK(cudaEventCreateWithFlags(&records[event.block], cudaEventDisableTiming));
      C10_CUDA_CHECK(cudaEventRecord(records[event.block], stream));
      break;
    case wait_for_record:
      C10_CUDA_CHECK(cudaStreamWaitEvent(stream, records.at(event.block), 0));
      break;
    case await_record:
      C10_CUDA_CHECK(cudaEventSynchronize(records.at(event.block)));
      break;
    case await_stream:
      C10_CUDA_CHECK(cudaStreamSynchronize(stream));
      break;
    case await_device:
      C10_CUDA_CHECK(cudaDeviceSynchronize());
      break;
    case record_stream:
      c10::cuda::CUDACachingAllocator::recordStream(blocks[event.block], streams[event.stream]);
      break;
    case empty_cache:
      c10::cuda::CUDACachingAllocator::emptyCache();
      break;
    case begin_capture:  // Python then begins it
      c10::cuda::setCurrentCUDAStream(streams[event.stream]);
      break;
    default:
      TORCH_CHECK(false, "the sequence has an unknown action, ", int{event.action});
  }
  const bool is_last_wait = event.bytes;
  if (is_last_wait) C10_CUDA_CHECK(cudaEventDestroy(records.extract(event.block).mapped()));
}

size_t free_bytes() {
  size_t free, total;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return free;
}

// The median of batches, so that being descheduled does not count.
template <class Pair>
double nanoseconds_each(int64_t count, Pair pair) {
  constexpr int batch = 500;
  std::vector<int64_t> times(std::max<int64_t>(count / batch, 1));
  for (auto& time : times) {
    const int64_t start = now();
    for (int i = 0; i < batch; ++i) pair();
    time = now() - start;
  }
  std::ranges::sort(times);
  return double(times[times.size() / 2]) / batch;
}

size_t small_size(std::mt19937& random) { return 1 + random() % 2048; }

}  // namespace

extern "C" {

const char* bench_error() { return last_error.c_str(); }

// Records PyTorch's own allocator from now on, and the simulator unless `listen` is null.
Status bench_listen(decltype(simcuda_listen)* listen) {
  return guarded([&] {
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
      if (entry.action_ != entry.ALLOC && entry.action_ != entry.FREE_REQUESTED) return;
      const Action action = entry.action_ == entry.ALLOC ? allocate : deallocate;
      recorder.note(action, entry.addr_, entry.size_, entry.stream_);
    });
    if (listen) listen([](const simcuda_deed* deed) { recorder.note(*deed); });
  });
}

Status bench_note(int64_t action, uintptr_t address, int64_t bytes, void* stream) {
  return guarded([&] { recorder.note(Action(action), address, bytes, stream); });
}

Status bench_take_events(Event* out, int64_t room, int64_t* count) {
  return guarded([&] { *count = recorder.take(out, room); });
}

Status bench_prepare(int64_t block_count, int64_t stream_count) {
  return guarded([&] {
    blocks.resize(block_count);
    streams = {c10::cuda::getDefaultCUDAStream()};
    while (std::ssize(streams) < stream_count) streams.push_back(c10::cuda::getStreamFromPool());
  });
}

// Occupies the device but for `bytes`.
Status bench_leave_free(int64_t bytes) {
  return guarded([&] {
    void* ballast;
    TORCH_CHECK(free_bytes() >= size_t(bytes), "the GPU has less than ", bytes, " bytes free");
    C10_CUDA_CHECK(cudaMalloc(&ballast, free_bytes() - bytes));
  });
}

// Lowers `*least_free`, unless it is null, to the least that the device had free.
Status bench_replay(const Event* events, int64_t count, size_t* least_free) {
  return guarded([&] {
    for (const Event* event = events; event != events + count; ++event) {
      if (event->action == begin_capture) switch_to(event->stream);
      if (event->action != allocate && event->action != deallocate) {
        replay_other(*event);
        continue;
      }
      auto& block = blocks[event->block];
      if (event->action == deallocate) {
        block.clear();
        continue;
      }
      switch_to(event->stream);
      block = take(event->bytes);
      if (event->bytes >= worked_on_from)
        C10_CUDA_CHECK(cudaMemsetAsync(block.get(), 0, 1, streams[current_stream]));
      if (least_free) *least_free = std::min(*least_free, free_bytes());
    }
  });
}

// Replays the program's own kernels and waits too, and adds none.
Status bench_replay_work(const Event* events, int64_t count, decltype(simcuda_occupy)* occupy) {
  return guarded([&] {
    for (const Event& event : std::span(events, count)) {
      if (event.action == work) {
        occupy(streams[event.stream].stream(), event.block, event.bytes);
      } else if (event.action == allocate) {
        c10::cuda::setCurrentCUDAStream(streams[event.stream]);
        blocks[event.block] = take(event.bytes);
      } else if (event.action == deallocate) {
        blocks[event.block].clear();
      } else {
        replay_other(event);
      }
    }
  });
}

// Times each event, less the clock's own cost. If `driver_calls` is not null, also marks the
// events during which that counter moved.
Status bench_time_replay(const Event* events, int64_t count, double* nanoseconds,
                         long (*driver_calls)(), bool* called_driver) {
  return guarded([&] {
    const double clock_cost = nanoseconds_each(20'000, now);
    long calls = driver_calls ? driver_calls() : 0;
    for (int64_t i = 0; i < count; ++i) {
      const Event event = events[i];
      if (event.action != allocate && event.action != deallocate) continue;
      if (event.action == allocate) switch_to(event.stream);
      c10::DataPtr block = std::move(blocks[event.block]);
      const int64_t start = now();
      if (event.action == allocate)
        block = take(event.bytes);
      else
        block.clear();
      nanoseconds[i] = double(now() - start) - clock_cost;
      blocks[event.block] = std::move(block);
      if (driver_calls) called_driver[i] = std::exchange(calls, driver_calls()) != calls;
    }
  });
}

Status bench_time_pairs(int64_t bytes, int64_t count, double* nanoseconds) {
  return guarded([&] { *nanoseconds = nanoseconds_each(count, [&] { take(bytes); }); });
}

// Leaves `count` small blocks live, with half as many gaps between them.
Status bench_keep_live(int64_t count) {
  return guarded([&] {
    std::mt19937 random;
    std::vector<c10::DataPtr> gaps;
    for (int64_t i = 0; i < count; ++i) {
      background.push_back(take(small_size(random)));
      if (i % 2) gaps.push_back(take(small_size(random)));
    }
  });
}

// Frees one of the kept blocks, chosen at random, and allocates another in its place.
Status bench_time_churn(int64_t count, double* nanoseconds) {
  return guarded([&] {
    std::mt19937 random;
    *nanoseconds = nanoseconds_each(count, [&] {
      auto& block = background[random() % background.size()];
      block.clear();
      block = take(small_size(random));
    });
  });
}

// Runs pairs on devices 0 to `threads` - 1 at once, or `instead` if it is not null.
Status bench_time_threads(int64_t threads, int64_t count, void (*instead)(int device),
                          double* nanoseconds) {
  return guarded([&] {
    std::barrier ready(threads);
    std::vector<std::future<double>> results;
    for (int device = 0; device < threads; ++device)
      results.push_back(std::async(std::launch::async, [&, device] {
        ready.arrive_and_wait();
        c10::cuda::set_device(device);
        if (instead) return nanoseconds_each(count, [&] { instead(device); });
        return nanoseconds_each(count, [] { take(4096); });
      }));
    *nanoseconds = 0;
    for (auto& result : results) *nanoseconds += result.get() / threads;
  });
}
}
