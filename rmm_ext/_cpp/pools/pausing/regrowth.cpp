#include "pools/pausing/regrowth.hpp"

namespace rmm_ext {

void Regrowth::remember() {
  if (pool_.layout != Layout::paged) return;
  std::vector<Gap> gaps;
  std::size_t bytes = 0;
  for (Lane& lane : lanes_.all()) {
    if (!lane.permanent || &lane == &lanes_.unowned()) continue;
    for (const FreeIndex& index : lane.free)
      index.for_each(pages_.granule(), [&](const Block* gap) {
        const std::uintptr_t start = round_up(gap->address, pages_.granule());
        const std::uintptr_t end = round_down(gap->end(), pages_.granule());
        if (start < end) gaps.push_back({{start, end - start}, &lane, gap->zone});
        bytes += gap->bytes;
      });
  }
  const bool took_no_step = !gaps_.empty() && bytes < bytes_ / 2;  // since the last pause
  if (!took_no_step) {
    gaps_ = std::move(gaps);
    bytes_ = bytes;
  }
  due_at_live_bytes_ = pool_.counters().live_bytes + bytes_ / 2;
}

[[gnu::noinline]] void Regrowth::regrow() {
  const policy::Load load = pool_.load();
  if (load.repetition == policy::Repetition::novel) return;
  const std::vector<Gap> parts = parts_without_pages(std::exchange(gaps_, {}));
  std::size_t grown = load.held;
  for (const Gap& part : parts) grown += part.bytes;
  const std::size_t ceiling = std::min(mapper_.cap(), mapper_.ask_reachable_bytes());
  if (grown > ceiling) return;

  constexpr unsigned trims = 2;  // whoever has paused once will do so again
  const std::size_t granule = pages_.granule();
  const std::size_t page_bytes = std::max(
      policy::page_bytes(grown, ceiling, granule),
      round_down(policy::regrown_page_bytes(trims, ceiling - grown, load.repetition), granule));
  for (const Gap& part : parts) {
    Block* hole = first_hole_in(part);
    const Target target{hole, part.bytes, true, part.address - hole->address};
    if (!mapper_.fill(*part.lane, part.zone, target, {}, part.bytes,
                      part.zone == for_small ? granule : page_bytes))
      return;
  }
}

Block* Regrowth::first_hole_in(Range range) const noexcept {
  const auto hole = std::ranges::upper_bound(space_.holes(), range.address, {}, &Block::end);
  const bool overlaps =
      range.bytes && hole != space_.holes().end() && (*hole)->address < range.end();
  return overlaps ? *hole : nullptr;
}

std::vector<Regrowth::Gap> Regrowth::parts_without_pages(const std::vector<Gap>& gaps) const {
  std::vector<Gap> parts;
  for (Gap rest : gaps)
    while (const Block* hole = first_hole_in(rest)) {
      const std::uintptr_t start = std::max(rest.address, hole->address);
      const std::uintptr_t end = std::min(rest.end(), hole->end());
      parts.push_back({{start, end - start}, rest.lane, rest.zone});
      rest.bytes = rest.end() - end;
      rest.address = end;
    }
  return parts;
}

}  // namespace rmm_ext
