#include "pool/placement/gap_maker.hpp"

namespace rmm_ext {

Block* GapMaker::make(Lane& lane, std::size_t bytes, const policy::Load& load,
                      std::uint64_t signature, Pressure pressure) {
  const std::optional<Target> target = mapper_.choose_target(lane, bytes);
  if (!target) return nullptr;
  const bool can_grow = pressure == Pressure::none;
  if (can_grow && policy::prefers_to_grow(load, large, target->missing))
    return grow(lane, bytes, load.repetition, pressure);
  std::vector<IdlePage> idle = mapper_.movable_pages(lane);
  if (idle.empty() || (can_grow && !policy::worth_moving(load.repetition, bytes, bytes_of(idle))))
    return grow(lane, bytes, load.repetition, pressure);

  bool stitches = load.repetition != policy::Repetition::novel && pressure != Pressure::last_resort;
  if (can_grow && !stitches) {
    if (!policy::is_a_growing_row(
            space_.count_growing(policy::smallest_before_growth(bytes), bytes))) {
      stitches = policy::always_stitches(load, bytes, target->missing) ||
                 policy::stitches_on_trust(novel_stitches_++);
    } else if (policy::needs_room_to_roll(load, bytes)) {
      return grow(lane, bytes, load.repetition, pressure);
    }
  }
  if (stitches) return stitch(lane, bytes, *target, std::move(idle), signature, load.repetition);
  return move(lane, bytes, std::move(idle), load.repetition);
}

Block* GapMaker::grow(Lane& lane, std::size_t bytes, policy::Repetition repetition,
                      Pressure pressure) {
  const bool can_grow = pressure == Pressure::none;
  const bool separate =
      can_grow && policy::grows_separately(bytes, last_grown_for_, separate_in_a_row_);
  separate_in_a_row_ = separate ? separate_in_a_row_ + 1 : 0;
  if (!separate) last_grown_for_ = bytes;
  std::optional<Target> target =
      separate ? mapper_.choose_separate_target(lane, bytes) : mapper_.choose_target(lane, bytes);
  if (!target) return nullptr;
  if (can_grow) {
    const std::size_t least = policy::least_growth(
        counters_.peak_held_bytes, page_bytes(target->missing, repetition), pages_.granule());
    target->missing =
        std::max(target->missing,
                 std::min({least, mapper_.headroom(), target->hole->bytes - target->offset}));
  }
  return fill(lane, *target, {}, repetition);
}

// New pages, if the idle ones are too few, get their home at `target`.
Block* GapMaker::stitch(Lane& lane, std::size_t bytes, Target target, std::vector<IdlePage> idle,
                        std::uint64_t signature, policy::Repetition repetition) {
  if (const std::size_t lacking = excess(bytes, bytes_of(idle))) {
    target.missing = std::min(round_up(lacking, pages_.granule()), target.missing);
    Block* grown = fill(lane, target, {}, repetition);
    if (!grown || grown->bytes >= bytes) return grown;
    idle = mapper_.movable_pages(lane);
  }
  return stitches_.make(lane, bytes, signature, idle);
}

Block* GapMaker::move(Lane& lane, std::size_t bytes, std::vector<IdlePage> idle,
                      policy::Repetition repetition) {
  const std::optional<Target> target = mapper_.choose_target(lane, bytes, largest_of(idle));
  if (!target) return nullptr;
  const Block* beside = target->at_start ? target->hole->before : target->hole->after;
  std::erase_if(idle, [&](const IdlePage& page) { return page.gap == beside; });
  return fill(lane, *target, idle, repetition);
}

Block* GapMaker::fill(Lane& lane, const Target& target, std::span<const IdlePage> idle,
                      policy::Repetition repetition) {
  std::size_t count = 0, fresh_bytes = target.missing;
  while (count < idle.size() && fresh_bytes)
    fresh_bytes = excess(fresh_bytes, idle[count++].page.bytes);
  return mapper_.fill(lane, for_large, target, idle.first(count), fresh_bytes,
                      page_bytes(fresh_bytes, repetition));
}

std::size_t GapMaker::page_bytes(std::size_t growth, policy::Repetition repetition) {
  const std::size_t grown = counters_.held_bytes + growth, ceiling = mapper_.ceiling(growth);
  const std::size_t spare =
      grown > counters_.peak_held_bytes ? 0 : excess(ceiling, counters_.peak_held_bytes);
  return std::max(
      policy::page_bytes(grown, ceiling, pages_.granule()),
      round_down(policy::regrown_page_bytes(trims_, spare, repetition), pages_.granule()));
}

}  // namespace rmm_ext
