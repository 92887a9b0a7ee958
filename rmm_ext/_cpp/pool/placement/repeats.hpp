#pragma once

#include <bit>
#include <vector>

#include "pool/placement/size_order.hpp"

namespace rmm_ext {

// Notices that a program repeats itself. A large request's size and the bytes that were live make
// a signature, which comes again in each step of the same shapes.
class Repeats {
 public:
  void note(std::size_t bytes, std::size_t live_bytes) noexcept {
    signature_ = (bytes * 0x9e3779b97f4a7c15 ^ live_bytes) * 0xd6e8feb86659fd93;
    signature_ = (signature_ ^ signature_ >> 32) * 0xd6e8feb86659fd93;
    Slot& slot = slots_[signature_ >> 48];
    const auto tag = std::uint16_t(signature_ >> 32);
    const unsigned visits = slot.tag == tag ? slot.visits : 0;
    slot = {tag, std::uint16_t(std::min(visits + 1, policy::visits_until_steady))};
    known_ = known_ << 1 | (visits > 0);
    familiar_ = familiar_ << 1 | (visits == policy::visits_until_steady);
    size_order_.note(bytes, live_bytes, visits > 0);
    if (!visits && repetition() == policy::Repetition::novel) novel_bytes_ += bytes;
  }
  void note_trim() noexcept { novel_bytes_ = 0; }

  std::uint64_t signature() const noexcept { return signature_; }  // the last that was noted
  std::size_t novel_bytes() const noexcept { return novel_bytes_; }
  policy::Repetition repetition() const noexcept {
    if (policy::drifts(std::popcount(known_), size_order_.streak()))
      return policy::Repetition::steady;
    return policy::repetition(known_ & 1, std::popcount(known_), std::popcount(familiar_));
  }

 private:
  struct Slot {
    std::uint16_t tag, visits;
  };

  std::vector<Slot> slots_ = std::vector<Slot>(1 << 16);
  SizeOrder size_order_;
  std::size_t novel_bytes_ = 0;
  std::uint64_t signature_ = 0;
  std::uint64_t known_ = 0, familiar_ = 0;  // a bit for each of the last 64 signatures
};

}  // namespace rmm_ext
