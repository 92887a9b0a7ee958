// The work queued on the model GPU: what has finished, and what must come before what.
// Nothing finishes unless somebody waits for it or calls `finish`.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <vector>

#include "report.hpp"

namespace model {

using StreamId = std::uint64_t;          // never reused; 0 is no stream
using Time = std::uint64_t;              // numbers the work of all streams in the order queued
using Clock = std::map<StreamId, Time>;  // each stream's latest work that comes first

class Timeline {
 public:
  static constexpr StreamId legacy = 1;

  explicit Timeline(int device) : device_(device) {}

  // The lowest free handle, so that a destroyed stream's is soon another's.
  CUstream create_stream(bool blocking = false) {
    std::uintptr_t handle = 0x1000 << 8 * device_;
    while (handles_.contains(CUstream(handle))) handle += 0x10;
    handles_[CUstream(handle)] = ++last_stream_;
    if (blocking) blocking_.insert(last_stream_);
    return CUstream(handle);
  }

  bool is_blocking(StreamId stream) const { return blocking_.contains(stream); }
  void declare_permanent(CUstream handle) { permanent_.insert(find(handle)); }

  // Its queued work goes on.
  void destroy_stream(CUstream handle) { handles_.erase(handle); }

  // What the handle means to this thread now; 0 if nothing.
  StreamId find(CUstream handle) {
    if (handle == nullptr || handle == CU_STREAM_LEGACY) return legacy;
    if (handle == CU_STREAM_PER_THREAD) {
      thread_local StreamId own[2];
      if (!own[device_]) blocking_.insert(own[device_] = ++last_stream_);
      return own[device_];
    }
    const auto found = handles_.find(handle);
    return found == handles_.end() ? 0 : found->second;
  }

  Time now() const { return now_; }

  void enqueue(StreamId stream) {
    unfinished_[stream].push_back(++now_);
    clocks_[stream][stream] = now_;
  }

  Clock after(StreamId stream) const {
    const auto found = clocks_.find(stream);
    return found == clocks_.end() ? Clock{} : found->second;
  }

  // The default stream waits for the blocking ones.
  Clock at_event_on(StreamId stream) {
    for (const auto& [other, _] : unfinished_)
      if (stream == legacy && is_blocking(other)) wait(legacy, after(other));
    return after(stream);
  }

  // What the pool must wait for after a free on this stream. Any of these may be reading the block.
  Clock at_free_on(StreamId freeing) const {
    Clock all = after_everything();
    std::erase_if(all, [&](const auto& entry) {
      return entry.first != freeing && !is_blocking(entry.first) &&
             !permanent_.contains(entry.first);
    });
    return all;
  }

  Clock after_everything() const {
    Clock all;
    for (const auto& [stream, work] : unfinished_) all[stream] = work.back();
    return all;
  }

  void wait(StreamId stream, const Clock& clock) {
    for (const auto& [other, time] : clock) {
      Time& known = clocks_[stream][other];
      known = std::max(known, time);
    }
  }

  void finish(const Clock& clock) {
    for (const auto& [stream, time] : clock) {
      const auto found = unfinished_.find(stream);
      if (found == unfinished_.end()) continue;
      auto& work = found->second;
      work.erase(work.begin(), std::ranges::upper_bound(work, time));
      if (work.empty()) unfinished_.erase(found);
    }
    for (auto& [_, known] : clocks_)
      std::erase_if(known,
                    [&](const auto& entry) { return precedes(entry.first, entry.second, 0); });
    std::erase_if(clocks_, [](const auto& entry) { return entry.second.empty(); });
  }

  bool finished(const Clock& clock) const { return precedes(clock, 0); }
  bool precedes(const Clock& clock, StreamId later) const {
    return std::ranges::all_of(
        clock, [&](auto entry) { return precedes(entry.first, entry.second, later); });
  }

  // Whether the work of `earlier` up to `time` has finished, or must before new work of `later`.
  bool precedes(StreamId earlier, Time time, StreamId later) const {
    const auto found = unfinished_.find(earlier);
    if (found == unfinished_.end() || found->second.front() > time) return true;
    const auto clock = clocks_.find(later);
    if (clock == clocks_.end() || !clock->second.contains(earlier)) return false;
    return clock->second.at(earlier) >= *std::prev(std::ranges::upper_bound(found->second, time));
  }

  bool everything_precedes(Time time, StreamId later) const {
    return std::ranges::all_of(
        unfinished_, [&](const auto& entry) { return precedes(entry.first, time, later); });
  }

 private:
  const int device_;
  Time now_ = 0;
  StreamId last_stream_ = legacy;
  std::map<CUstream, StreamId> handles_;
  std::set<StreamId> blocking_, permanent_{legacy};
  std::map<StreamId, std::deque<Time>> unfinished_;
  std::map<StreamId, Clock> clocks_;
};

}  // namespace model
