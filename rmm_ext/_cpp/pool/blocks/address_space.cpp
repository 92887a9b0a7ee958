#include "pool/blocks/address_space.hpp"

#include <utility>

#include "base/errors.hpp"

namespace rmm_ext {

void AddressSpace::make_room_for_holes(std::size_t count) {
  make_room(count);
  holes_.reserve(std::bit_ceil(holes_.size() + count));
}

void AddressSpace::make_room_for_range() {
  make_room_for_holes(3);
  first_edges_.reserve(std::bit_ceil(first_edges_.size() + 1));
}

Block* AddressSpace::add_range(Range range) noexcept {
  Block* first = blocks_.take();
  Block* whole = blocks_.take();
  Block* last = blocks_.take();
  *first = *whole = *last = Block{};
  first->state = last->state = Block::State::edge;
  first->after = last->before = whole;
  whole->before = first;
  whole->after = last;
  static_cast<Range&>(*whole) = range;
  first_edges_.push_back(first);
  return whole;
}

Block* AddressSpace::add_segment(Range range, Zone zone, Lane& lane) noexcept {
  Block* whole = add_range(range);
  whole->zone = zone;
  whole->segment = ++segments_added_;
  return put(whole, lane, 0);
}

void AddressSpace::remove_range(Block* whole) noexcept {
  std::erase(first_edges_, whole->before);
  for (Block* block : {whole->before, whole->after, whole}) blocks_.give(block);
}

void AddressSpace::divide_range(Block* first) noexcept {
  Block* end = blocks_.take();
  Block* start = blocks_.take();
  *end = *start = Block{};
  end->state = start->state = Block::State::edge;
  end->before = std::exchange(first->before, start);
  end->before->after = end;
  start->after = first;
  first_edges_.push_back(start);
}

Block* AddressSpace::lengthen_range(Block* last_edge, std::size_t bytes) noexcept {
  Block* last = last_edge->before;
  last->bytes += bytes;
  return split(last, last->bytes - bytes);
}

Block* AddressSpace::cut(Block* from, Range part) noexcept {
  const bool is_hole = from->state == Block::State::hole;
  const auto keep = [&](Block* rest) {
    if (!is_hole) return rest->lane->free[rest->zone].insert(rest);
    holes_.insert(place_of(rest), rest);
  };
  if (is_hole) {
    holes_.erase(place_of(from));
  } else {
    from->lane->free[from->zone].remove(from);
  }
  Block* block = from;
  if (part.address > from->address) {
    block = split(from, part.address - from->address);
    keep(from);
  }
  if (block->bytes > part.bytes) keep(split(block, part.bytes));
  return block;
}

void AddressSpace::put_hole(Block* block) noexcept {
  if (block->after->state == Block::State::hole) {
    holes_.erase(place_of(block->after));
    absorb_next(block);
  }
  if (block->before->state == Block::State::hole) return absorb_next(block->before);
  block->state = Block::State::hole;
  holes_.insert(place_of(block), block);
}

void AddressSpace::check_invariants() const {
  using enum Block::State;
  std::size_t holes = 0;
  for_each([&](const Block& block) {
    const Block& next = *block.after;
    invariant(block.bytes && block.address % block_alignment == 0, "blocks are aligned");
    invariant(next.before == &block && (next.state == edge || next.address == block.end()),
              "blocks tile their range");
    invariant(block.state != free || next.state != free || next.lane != block.lane ||
                  next.zone != block.zone,
              "free neighbours are merged");
    invariant(block.state != hole || next.state != hole, "holes are merged");
    holes += block.state == hole;
  });
  invariant(holes == holes_.size(), "every hole is indexed");
}

}  // namespace rmm_ext
