#include "pool/blocks/fences.hpp"

namespace rmm_ext {

void Fences::cover(CUstream stream, StreamId id) noexcept {
  try {
    std::optional<CudaEvent> event = streams_.record(stream);
    if (!event) return leave_uncovered(id);
    if (id == any_stream) id = streams_.id_of(stream);
    covered_[id] = std::move(*event);
    if (uncovered_ == id) uncovered_.reset();
  } catch (const std::exception&) {
    leave_uncovered(id);
  }
}

void Fences::cover_device() noexcept {
  try {
    std::optional<CudaEvent> event = streams_.record_device();
    if (!event) return leave_uncovered(any_stream);
    covered_[any_stream] = std::move(*event);
    uncovered_.reset();
  } catch (const std::exception&) {
    leave_uncovered(any_stream);
  }
}

void Fences::leave_uncovered(StreamId stream) noexcept {
  uncovered_ = uncovered_.value_or(stream) == stream ? stream : any_stream;
}

bool Fences::advance() {
  const bool covers_all = record();
  poll();
  return covers_all;
}

bool Fences::advance_for_device() {
  const bool covers_all = !streams_.any_capturing() && record_device();
  poll();
  return covers_all;
}

bool Fences::record() {
  if (last_free_ < open_epoch_) return true;
  if (uncovered_) return false;
  std::optional<std::vector<CudaEvent>> events = streams_.record_permanent();
  if (events) add(std::move(*events), false);
  return events.has_value();
}

bool Fences::record_device() {
  if (last_free_ < open_epoch_ && (pending_.empty() || pending_.back().is_of_device)) return true;
  std::optional<CudaEvent> event = streams_.record_device();
  if (!event) return false;
  std::vector<CudaEvent> events;
  events.push_back(std::move(*event));
  add(std::move(events), true);
  uncovered_.reset();
  return true;
}

void Fences::add(std::vector<CudaEvent> events, bool is_of_device) {
  pending_.reserve(most_pending);
  if (pending_.size() == most_pending) {  // the new one takes the place of the last
    Fence& last = pending_.back();
    if (last.is_of_device && !covered_.contains(any_stream))
      covered_[any_stream] = std::move(last.events.back());
    covered_.merge(last.of_others);
    pending_.pop_back();
  }
  pending_.push_back({open_epoch_++, is_of_device, std::move(events), std::exchange(covered_, {})});
}

void Fences::poll() {
  while (!pending_.empty()) {
    auto& [epoch, is_of_device, events, of_others] = pending_.front();
    for (; !of_others.empty(); of_others.erase(of_others.begin()))
      if (!of_others.begin()->second.reached()) return;
    for (; !events.empty(); events.pop_back())
      if (!events.back().reached()) return;
    settled_ = epoch;
    pending_.erase(pending_.begin());
  }
}

Epoch Fences::block_stream(CUstream stream) {
  if (!advance_for_device() || pending_.empty()) return 0;
  pending_.back().events.back().block_stream(stream);
  return pending_.back().epoch;
}

bool Fences::block_host() {
  poll();
  if (all_settled()) return false;
  streams_.synchronize();
  pending_.clear();
  covered_.clear();
  uncovered_.reset();
  settled_ = open_epoch_++;
  return true;
}

}  // namespace rmm_ext
