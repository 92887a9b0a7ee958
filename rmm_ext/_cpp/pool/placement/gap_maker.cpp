#include "pool/placement/gap_maker.hpp"

namespace rmm_ext {

Block* GapMaker::make(Lane& lane, std::size_t bytes, const policy::Load& load,
                      std::uint64_t signature, Pressure pressure) {
  const std::optional<Target> target = mapper_.choose_target(lane, bytes);
  if (!target) return nullptr;
  const bool can_grow = pressure == Pressure::none;
  if (can_grow && policy::grows_before_remapping(load, bytes, target->missing))
    return grow(lane, bytes, load, pressure);
  std::vector<IdlePage> idle = mapper_.movable_pages(lane);
  keep_within_mappings(idle);
  if (idle.empty() || (can_grow && !policy::is_worth_remapping(load, bytes_of(idle))))
    return grow(lane, bytes, load, pressure);

  // A stitch leaves the layout as it is. But on a full card its tail is dear, and where sizes do
  // not recur, the gap that a move makes serves them all.
  const bool stitches = can_grow || (load.repeats && pressure != Pressure::last_resort);
  if (stitches) return stitch(lane, bytes, *target, std::move(idle), signature, load);
  return move(lane, bytes, std::move(idle), load);
}

Block* GapMaker::grow(Lane& lane, std::size_t bytes, const policy::Load& load, Pressure pressure) {
  const bool can_grow = pressure == Pressure::none;
  const bool separate =
      can_grow && policy::grows_separately(load, bytes, last_grown_for_, separate_in_a_row_);
  separate_in_a_row_ = separate ? separate_in_a_row_ + 1 : 0;
  const std::size_t previous = last_grown_for_;
  if (!separate) last_grown_for_ = bytes;
  std::optional<Target> target =
      separate ? mapper_.choose_separate_target(lane, bytes) : mapper_.choose_target(lane, bytes);
  if (!target) return nullptr;
  if (can_grow) {
    const std::size_t fewest =
        round_up(policy::fewest_bytes_to_grow(load, bytes, target->missing), pages_.granule());
    const std::size_t room = std::min(mapper_.headroom(), target->hole->bytes - target->offset);
    target->missing = std::max(target->missing, std::min({fewest, page_bytes(load, fewest), room}));
    const std::size_t page = std::min(target->missing, page_bytes(load, target->missing));
    if (target->at_start && policy::ends_in_a_small_page(bytes, previous, page))
      target->in_granules = pages_.granule();
  }
  return fill(lane, *target, {}, load);
}

// New pages, if the idle ones are too few, get their home at `target`.
Block* GapMaker::stitch(Lane& lane, std::size_t bytes, Target target, std::vector<IdlePage> idle,
                        std::uint64_t signature, const policy::Load& load) {
  if (const std::size_t lacking = excess(bytes, bytes_of(idle))) {
    target.missing = std::min(round_up(lacking, pages_.granule()), target.missing);
    Block* grown = fill(lane, target, {}, load);
    if (!grown || grown->bytes >= bytes) return grown;
    idle = mapper_.movable_pages(lane);
    keep_within_mappings(idle);
    if (bytes_of(idle) < bytes) return grow(lane, bytes, load, Pressure::cannot_grow);
  }
  return stitches_.make(lane, bytes, signature, idle);
}

Block* GapMaker::move(Lane& lane, std::size_t bytes, std::vector<IdlePage> idle,
                      const policy::Load& load) {
  const std::optional<Target> target = mapper_.choose_target(lane, bytes, largest_of(idle));
  if (!target) return nullptr;
  const Block* beside = target->at_start ? target->hole->before : target->hole->after;
  std::erase_if(idle, [&](const IdlePage& page) { return page.gap == beside; });
  return fill(lane, *target, idle, load);
}

Block* GapMaker::fill(Lane& lane, const Target& target, std::span<const IdlePage> idle,
                      const policy::Load& load) {
  std::size_t count = 0, fresh_bytes = target.missing;
  while (count < idle.size() && fresh_bytes)
    fresh_bytes = excess(fresh_bytes, idle[count++].page.bytes);
  return mapper_.fill(lane, for_large, target, idle.first(count), fresh_bytes,
                      page_bytes(load, fresh_bytes));
}

void GapMaker::keep_within_mappings(std::vector<IdlePage>& idle) const {
  const std::size_t room = excess(limits::most_second_mappings, pages_.second_mappings());
  if (idle.size() > room) idle.resize(room);
}

std::size_t GapMaker::page_bytes(const policy::Load& load, std::size_t growth) {
  const std::size_t bytes = policy::page_bytes(load, growth, mapper_.ceiling(growth));
  return std::max(round_down(bytes, pages_.granule()), pages_.granule());
}

}  // namespace rmm_ext
