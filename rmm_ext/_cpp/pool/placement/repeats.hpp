#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace rmm_ext {

// Notices that a program repeats itself. A large request's size and the bytes that were live make
// a signature, which comes again in each step of the same shapes.
class Repeats {
 public:
  void note(std::size_t bytes, std::size_t live_bytes) noexcept {
    signature_ = (bytes * 0x9e3779b97f4a7c15 ^ live_bytes) * 0xd6e8feb86659fd93;
    signature_ = (signature_ ^ signature_ >> 32) * 0xd6e8feb86659fd93;
    const auto tag = std::uint16_t(signature_ >> 32);
    const bool is_known = slot().tag == tag;
    if (!is_known) slot() = {tag, false, 0};
    known_ = known_ << 1 | is_known;
  }
  // A loan counts only if the pool has remapped pages since this request's last one.
  void note_loan(std::uint64_t remaps) noexcept {
    slot().has_borrowed |= slot().remaps != std::uint8_t(remaps);
    slot().remaps = std::uint8_t(remaps);
  }
  void forget_loans() noexcept { slot().has_borrowed = false; }

  // These are about the last request that was noted.
  std::uint64_t signature() const noexcept { return signature_; }
  bool has_borrowed() const noexcept { return slots_[signature_ >> 48].has_borrowed; }
  // A known signature may have lost its slot to another, so its neighbours in time count too.
  bool repeats() const noexcept { return known_ & 1 || std::popcount(known_) > 48; }

 private:
  struct Slot {
    std::uint16_t tag;
    bool has_borrowed;
    std::uint8_t remaps;
  };

  Slot& slot() noexcept { return slots_[signature_ >> 48]; }

  std::vector<Slot> slots_ = std::vector<Slot>(1 << 16);
  std::uint64_t signature_ = 0;
  std::uint64_t known_ = 0;  // a bit for each of the last 64 signatures
};

}  // namespace rmm_ext
