#pragma once

#include <algorithm>
#include <vector>

#include "base/slab.hpp"
#include "pool/blocks/lane.hpp"

namespace rmm_ext {

// The blocks in address order: splitting and merging, with no driver call. Neighbours merge
// when both are holes, or both free in one lane and zone.
class AddressSpace {
 public:
  // After this, `count` splits cannot fail. Nothing else here needs host memory.
  void make_room(std::size_t count) { blocks_.make_room(count); }
  void make_room_for_holes(std::size_t count);  // the same, and each split may add a hole
  void make_room_for_range();

  // Returns the one block that covers it, which is in no index, as the block to remove must be.
  Block* add_range(Range range) noexcept;
  void remove_range(Block* whole) noexcept;
  // A segment is a range that has memory behind all of it. Returns it as a gap of the lane.
  Block* add_segment(Range range, Zone zone, Lane& lane) noexcept;
  static bool fills_its_range(const Block& block) noexcept {
    return block.before->state == Block::State::edge && block.after->state == Block::State::edge;
  }
  void divide_range(Block* first) noexcept;  // the block starts a range of its own
  Block* lengthen_range(Block* last_edge, std::size_t bytes) noexcept;  // returns the new part

  // Takes `bytes` of a free block out of its index. One split.
  Block* take(Block* gap, std::size_t bytes) noexcept {
    FreeIndex& index = gap->lane->free[gap->zone];
    index.remove(gap);
    if (gap->bytes == bytes) return gap;
    index.insert(split(gap, bytes));
    return gap;
  }

  // Makes a block that is in no index free in `lane`. Returns it, merged.
  Block* put(Block* block, Lane& lane, Epoch freed_at) noexcept {
    FreeIndex& index = lane.free[block->zone];
    if (Block* after = block->after; after->is_gap_of(lane, block->zone)) {
      index.remove(after);
      freed_at = std::max(freed_at, after->freed_at);
      absorb_next(block);
    }
    if (Block* before = block->before; before->is_gap_of(lane, block->zone)) {
      index.remove(before);
      freed_at = std::max(freed_at, before->freed_at);
      absorb_next(block = before);
    }
    block->state = Block::State::free;
    block->lane = &lane;
    block->freed_at = freed_at;
    index.insert(block);
    return block;
  }

  // Hands a free block to another lane. Returns it, merged.
  Block* transfer(Block* gap, Lane& lane) noexcept {
    return put(take(gap, gap->bytes), lane, gap->freed_at);
  }

  // Takes part of a free block or a hole out of its index; the rest stays. Two splits.
  Block* cut(Block* from, Range part) noexcept;

  // Makes a block that is in no index a hole.
  void put_hole(Block* block) noexcept;

  // These two are for blocks that are in no index. Splitting returns the second part.
  Block* split(Block* block, std::size_t bytes) noexcept {
    Block* rest = blocks_.take();
    *rest = *block;
    rest->address += bytes;
    rest->bytes -= bytes;
    rest->before = block;
    block->bytes = bytes;
    block->after = block->after->before = rest;
    return rest;
  }

  void absorb_next(Block* block) noexcept {
    Block* next = block->after;
    block->bytes += next->bytes;
    block->after = next->after;
    block->after->before = block;
    blocks_.give(next);
  }

  const std::vector<Block*>& holes() const noexcept { return holes_; }  // in address order

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Block* edge : first_edges_)
      for (const Block* at = edge->after; at->state != Block::State::edge; at = at->after)
        visit(*at);
  }

  void check_invariants() const;

 private:
  auto place_of(const Block* hole) noexcept {
    return std::ranges::lower_bound(holes_, hole->address, {}, &Block::address);
  }

  Slab<Block> blocks_;
  std::vector<Block*> holes_, first_edges_;
  std::uint32_t segments_added_ = 0;
};

}  // namespace rmm_ext
