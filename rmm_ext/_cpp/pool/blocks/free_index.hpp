#pragma once

#include <bit>
#include <cstdint>

#include "pool/blocks/block.hpp"

namespace rmm_ext {

// Free blocks in bins about 3% apart, with two levels of bitmap over them, so that inserting,
// removing and finding a near-best fit each take constant time.
class FreeIndex {
 public:
  std::size_t bytes() const noexcept { return bytes_; }

  void insert(Block* block) noexcept {
    const unsigned bin = block->bin = std::uint16_t(bin_of(block->bytes));
    block->previous_free = nullptr;
    block->next_free = heads_[bin];
    if (heads_[bin]) heads_[bin]->previous_free = block;
    heads_[bin] = block;
    words_[bin / 64] |= bit(bin % 64);
    summary_ |= bit(bin / 64);
    bytes_ += block->bytes;
  }

  void remove(Block* block) noexcept {
    const unsigned bin = block->bin;
    if (block->next_free) block->next_free->previous_free = block->previous_free;
    if (block->previous_free) {
      block->previous_free->next_free = block->next_free;
    } else if (!(heads_[bin] = block->next_free) && !(words_[bin / 64] &= ~bit(bin % 64))) {
      summary_ &= ~bit(bin / 64);
    }
    bytes_ -= block->bytes;
  }

  // May overlook a fit that is deep in the request's own bin.
  Block* find(std::size_t bytes) const noexcept {
    return search(bytes, 4, [](const Block&) { return true; });
  }

  // Overlooks nothing, in time linear in the blocks passed over.
  template <class Accept>
  Block* find_if(std::size_t bytes, Accept accept) const {
    return search(bytes, ~0u, accept);
  }

  Block* find_any(std::size_t bytes) const {
    return find_if(bytes, [](const Block&) { return true; });
  }

  // Blocks of at least `bytes`, small bins first. `visit` must not change the index.
  template <class Visit>
  void for_each(std::size_t bytes, Visit visit) const {
    for (unsigned bin = next_bin(bin_of(bytes)); bin != bins; bin = next_bin(bin + 1))
      for (Block* block = heads_[bin]; block; block = block->next_free)
        if (block->bytes >= bytes) visit(block);
  }

 private:
  static constexpr unsigned steps = 5;  // log2 of the bins for each doubling
  static constexpr unsigned bins = 20 * 64;

  static constexpr std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }

  static constexpr unsigned bin_of(std::size_t bytes) noexcept {
    const std::size_t units = bytes / block_alignment;
    const unsigned shift = unsigned(std::bit_width(units | bit(steps))) - steps - 1;
    return (shift << steps) + unsigned(units >> shift);
  }

  // The first bin in use from `bin` up, or `bins`.
  unsigned next_bin(unsigned bin) const noexcept {
    if (const std::uint64_t word = words_[bin / 64] >> bin % 64)
      return bin + unsigned(std::countr_zero(word));
    const std::uint64_t later = summary_ & ~std::uint64_t{1} << bin / 64;
    if (!later) return bins;
    const auto word = unsigned(std::countr_zero(later));
    return word * 64 + unsigned(std::countr_zero(words_[word]));
  }

  // Among equals the oldest segment wins, so that every rank makes the same choice, and then the
  // lowest address, so that a repeated step settles into one layout.
  static bool is_better(const Block& a, const Block& b) noexcept {
    if (a.bytes != b.bytes) return a.bytes < b.bytes;
    return a.segment != b.segment ? a.segment < b.segment : a.address < b.address;
  }

  template <class Accept>
  Block* search(std::size_t bytes, unsigned depth, Accept accept) const {
    static_assert(bin_of(8 * largest_request) + 1 < bins);
    for (unsigned bin = next_bin(bin_of(bytes)); bin != bins; bin = next_bin(bin + 1)) {
      Block* best = nullptr;
      unsigned left = depth;
      for (Block* block = heads_[bin]; block && left--; block = block->next_free) {
        if (block->bytes < bytes || !accept(*block)) continue;
        if (!best || is_better(*block, *best)) best = block;
      }
      if (best) return best;
    }
    return nullptr;
  }

  std::size_t bytes_ = 0;
  std::uint64_t summary_ = 0;
  std::uint64_t words_[bins / 64]{};
  Block* heads_[bins]{};
};

}  // namespace rmm_ext
