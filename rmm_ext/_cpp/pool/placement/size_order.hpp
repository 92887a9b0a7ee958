#pragma once

#include <vector>

#include "pool/policy.hpp"

namespace rmm_ext {

// Notices that a program asks for the same sizes in the same order, though it keeps a few blocks
// of each step and so no signature comes twice. It remembers the sizes of four large requests in a
// row.
class SizeOrder {
 public:
  void note(std::size_t bytes, std::size_t live_bytes, bool is_known_signature) noexcept {
    last_sizes_ = last_sizes_ << 16 ^ bytes * 0x9e3779b97f4a7c15 >> 48;
    if (!is_known_signature && learn()) {
      streak_.requests_before += streak_.requests + 1;
      streak_.requests = streak_.bytes = 0;
    }
    ++streak_.requests;
    streak_.bytes += bytes;
    streak_.peak = std::max(streak_.peak, live_bytes + bytes);
  }

  const policy::Streak& streak() const noexcept { return streak_; }

 private:
  static constexpr int index_bits = 19;

  // Whether that order is new. A full table would know them all, so it is emptied in good time.
  bool learn() noexcept {
    auto heard =
        heard_[(last_sizes_ ^ last_sizes_ >> 32) * 0xd6e8feb86659fd93 >> (64 - index_bits)];
    if (heard) return false;
    if (++count_ % (heard_.size() / 4) == 0) std::fill(heard_.begin(), heard_.end(), false);
    return heard = true;
  }

  std::vector<bool> heard_ = std::vector<bool>(1 << index_bits);
  std::uint64_t last_sizes_ = 0;
  std::size_t count_ = 0;
  policy::Streak streak_;
};

}  // namespace rmm_ext
