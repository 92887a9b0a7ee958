#pragma once

#include <deque>
#include <map>

#include "pools/ledger/entry.hpp"

namespace rmm_ext {

// Blocks that have been freed but cannot go back yet: other streams may still use them, or a
// graph is being captured.
class PendingFrees {
 public:
  explicit PendingFrees(Device& device) : device_(device) {}

  bool empty() const noexcept { return count_ == 0; }
  // An entry that waits for several streams is visited several times.
  void for_each(auto visit) const {
    for (Entry* entry = unrecorded_; entry; entry = entry->next_pending) visit(*entry);
    for (const auto& [_, queue] : queues_)
      for (const auto& [event, entry] : queue) visit(*entry);
  }

  void add(Entry* entry) noexcept;

  // Calls `complete` on each block whose wait is over; with `block_host`, waits for all of them.
  void collect(bool block_host, const std::function<void(Entry*)>& complete);

 private:
  bool must_stay(const Entry& entry) const noexcept;
  bool record_events(Entry& entry);

  Device& device_;
  std::size_t count_ = 0;
  Entry* unrecorded_ = nullptr;  // a list of those with uses that no event follows yet
  std::map<Use, std::deque<std::pair<CudaEvent, Entry*>>> queues_;  // each finishes in order
};

}  // namespace rmm_ext
