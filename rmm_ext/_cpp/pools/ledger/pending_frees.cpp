#include "pools/ledger/pending_frees.hpp"

namespace rmm_ext {

void PendingFrees::add(Entry* entry) noexcept {
  ++count_;
  entry->unfinished_uses = 0;
  try {
    if (record_events(*entry) && entry->unfinished_uses) return;
  } catch (const std::exception&) {
    // A free cannot fail. The next allocation tries again, and reports the error if it lasts.
  }
  ++entry->unfinished_uses;
  entry->next_pending = std::exchange(unrecorded_, entry);
}

// Another resource's free may synchronise, which would ruin a capture.
bool PendingFrees::must_stay(const Entry& entry) const noexcept {
  return entry.source == Entry::Source::foreign && device_.captures.any();
}

// Puts an event behind each use. False if a capture is in the way of some.
bool PendingFrees::record_events(Entry& entry) {
  for (; !entry.uses.empty(); entry.uses.pop_back()) {
    const Use use = entry.uses.back();
    Device& user = Device::of(use.device);
    Streams& streams = user.streams;
    const auto no_capture = user.captures.exclude();
    // A stream beside a capture is safe, if our lock keeps that capture from ending meanwhile.
    const bool is_beside = &user == &device_ && !use.whole_device;
    if (!no_capture && !is_beside) return false;
    std::optional<CudaEvent> event =
        use.whole_device ? streams.record_device() : streams.record(use.stream);
    if (!event && !use.whole_device) return false;
    if (!event) {
      streams.synchronize();
      continue;
    }
    queues_[use].emplace_back(std::move(*event), &entry);
    ++entry.unfinished_uses;
  }
  return !must_stay(entry);
}

void PendingFrees::collect(bool block_host, const std::function<void(Entry*)>& complete) {
  block_host &= !device_.captures.any();
  const auto finish_use = [&](Entry* entry) {
    if (--entry->unfinished_uses) return;
    --count_;
    complete(entry);
  };
  // What a capture was in the way of at its free is not asked about again until that ends.
  for (Entry** link = &unrecorded_; *link && !device_.captures.any();) {
    if (record_events(**link)) {
      finish_use(std::exchange(*link, (*link)->next_pending));
    } else {
      link = &(*link)->next_pending;
    }
  }
  for (auto& [_, queue] : queues_) {
    if (block_host && !queue.empty()) queue.back().first.block_host();
    while (!queue.empty() && !must_stay(*queue.front().second) && queue.front().first.reached()) {
      Entry* const entry = queue.front().second;
      queue.pop_front();
      finish_use(entry);
    }
  }
  std::erase_if(queues_, [](const auto& use_and_queue) { return use_and_queue.second.empty(); });
}

}  // namespace rmm_ext
