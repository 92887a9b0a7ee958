// Which queued work comes before which, as vector clocks.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "model/ordering/time.hpp"

namespace simcuda {

// One stream's work. It outlives the stream for as long as anything waits on that work.
struct Timeline {
  long finished = 0;  // work is numbered across the whole process, in the order of queueing
  long last = 0;
};

// A set of unfinished work: the last piece on each timeline stands for all before it.
class Clock {
 public:
  Nanoseconds end = 0;  // when the last of the work ends, in modelled time

  void add(const std::shared_ptr<Timeline>& timeline, long work) {
    if (timeline->finished >= work) return;
    for (auto& entry : entries_) {
      if (entry.timeline != timeline) continue;
      entry.work = std::max(entry.work, work);
      return;
    }
    std::erase_if(entries_, is_finished);
    entries_.push_back({timeline, work});
  }

  void merge(const Clock& other) {
    if (&other == this) return;
    end = std::max(end, other.end);
    for (const auto& entry : other.entries_) add(entry.timeline, entry.work);
  }

  bool covers(const Timeline& timeline, long work) const {
    return timeline.finished >= work || std::ranges::any_of(entries_, [&](const Entry& entry) {
             return entry.timeline.get() == &timeline && entry.work >= work;
           });
  }

  bool covers(const Clock& other) const {
    return std::ranges::all_of(
        other.entries_, [&](const Entry& entry) { return covers(*entry.timeline, entry.work); });
  }

  bool finished() const { return std::ranges::all_of(entries_, is_finished); }

  // The host has waited for the work, or has seen that it is over.
  void finish() {
    host_time = std::max(host_time, end);
    for (auto& [timeline, work] : entries_) timeline->finished = std::max(timeline->finished, work);
    entries_.clear();
  }

 private:
  struct Entry {
    std::shared_ptr<Timeline> timeline;
    long work;
  };
  static bool is_finished(const Entry& entry) { return entry.timeline->finished >= entry.work; }

  std::vector<Entry> entries_;
};

}  // namespace simcuda
