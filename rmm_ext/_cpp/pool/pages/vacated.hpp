#pragma once

#include "pool/blocks/address_space.hpp"
#include "pool/pages/page_table.hpp"

namespace rmm_ext {

// Addresses whose page has moved on. They stay mapped for work that may still be queued.
class Vacated {
 public:
  Vacated(AddressSpace& space, PageTable& pages) : space_(space), pages_(pages) {}

  std::size_t bytes() const noexcept { return bytes_; }

  // The block is one whole mapping, and in no index.
  void add(Block* block) noexcept {
    block->state = Block::State::vacated;
    block->next_free = nullptr;
    (oldest_ ? newest_->next_free : oldest_) = block;
    newest_ = block;
    bytes_ += block->bytes;
  }

  void unmap_up_to(Epoch settled) {
    while (oldest_ && oldest_->freed_at <= settled) {
      space_.make_room_for_holes(1);
      pages_.unmap_vacated(*oldest_);
      bytes_ -= oldest_->bytes;
      space_.put_hole(std::exchange(oldest_, oldest_->next_free));
    }
  }

 private:
  AddressSpace& space_;
  PageTable& pages_;
  Block *oldest_ = nullptr, *newest_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace rmm_ext
