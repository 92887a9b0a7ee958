// Puts what PyTorch's allocator and the simulator report into one sequence, in order.
#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "sequence.hpp"
#include "simcuda.h"

class Recorder {
 public:
  void note(Action action, uintptr_t address, int64_t bytes, void* stream) {
    std::lock_guard guard{lock_};
    if (action == end_step) return events_.push_back({end_step, 0, 0, 0});
    if (action >= empty_cache) {  // these have a pool's number for an address
      return events_.push_back({action, index_of(stream), int32_t(address), 0});
    }
    if (action == allocate || action == allocate_buffer) {
      return events_.push_back(live_[address] = {action, index_of(stream), blocks_++, bytes});
    }
    const auto found = live_.find(address);
    if (found == live_.end()) return;  // not the allocator's, or empty
    const Event block = found->second;
    if (action == record_stream) return events_.push_back({action, index_of(stream), block.block});
    events_.push_back({action, block.stream, block.block, block.bytes});
    live_.erase(found);
  }

  void note(const simcuda_deed& deed) {
    static_assert(work + int{SIMCUDA_AWAIT_DEVICE} == await_device, "both have the same order");
    std::lock_guard guard{lock_};
    const auto number = int32_t(deed.kind == SIMCUDA_WORK ? deed.host_nanoseconds : deed.record);
    const auto action = Action(work + int{deed.kind});
    events_.push_back({action, index_of(deed.stream), number, deed.gpu_nanoseconds});
  }

  // Moves up to `room` of the oldest events out, and returns how many.
  int64_t take(Event* out, int64_t room) {
    std::lock_guard guard{lock_};
    const int64_t count = std::min(room, std::ssize(events_));
    std::copy_n(events_.begin(), count, out);
    events_.erase(events_.begin(), events_.begin() + count);
    return count;
  }

 private:
  int16_t index_of(void* stream) {
    return streams_.try_emplace(stream, streams_.size()).first->second;
  }

  std::mutex lock_;
  std::vector<Event> events_;
  std::unordered_map<uintptr_t, Event> live_;
  std::unordered_map<void*, int16_t> streams_{{nullptr, 0}};
  int32_t blocks_ = 0;
};
