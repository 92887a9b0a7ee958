#include "pool/placement/mapper.hpp"

#include <unordered_map>

#include "pool/limits.hpp"

namespace rmm_ext {

std::size_t bytes_of(std::span<const IdlePage> idle) noexcept {
  std::size_t bytes = 0;
  for (const auto& [page, _] : idle) bytes += page.bytes;
  return bytes;
}

std::size_t largest_of(std::span<const IdlePage> idle) noexcept {
  std::size_t bytes = 0;
  for (const auto& [page, _] : idle) bytes = std::max(bytes, page.bytes);
  return bytes;
}

std::size_t Mapper::cap() const noexcept {
  const std::size_t capacity = pages_.source().capacity();
  const std::size_t allowed = counters_.held_bytes + std::min(pages_.owner().room(), capacity);
  return round_down(std::min(allowed, capacity), pages_.granule());
}

std::size_t Mapper::ask_reachable_bytes() {
  return reachable_bytes_ = counters_.held_bytes + pages_.source().free_bytes();
}

std::size_t Mapper::ceiling(std::size_t growth) {
  if (counters_.held_bytes + growth > reachable_bytes_) ask_reachable_bytes();
  return std::min(cap(), reachable_bytes_);
}

void Mapper::add_idle_pages(Block* gap, std::vector<IdlePage>& idle) const {
  const auto& pages = pages_.pages();
  for (auto at = std::make_reverse_iterator(pages.lower_bound(gap->end()));
       at != pages.rend() && at->first >= gap->address; ++at)
    if (at->second.end() <= gap->end()) idle.push_back({at->second, gap});
}

std::vector<IdlePage> Mapper::idle_pages(const Lane& lane) const {
  std::vector<IdlePage> idle;
  for (const FreeIndex& index : lane.free)
    index.for_each(pages_.granule(), [&](Block* gap) { add_idle_pages(gap, idle); });
  return idle;
}

std::vector<IdlePage> Mapper::movable_pages(const Lane& lane) const {
  std::vector<IdlePage> idle = idle_pages(lane);
  std::erase_if(idle, [](const IdlePage& candidate) { return candidate.page.exported; });
  std::unordered_map<const Block*, std::size_t> movable;
  for (const auto& [page, gap] : idle) movable[gap] += page.bytes;
  std::ranges::stable_sort(idle, {}, [&](const IdlePage& candidate) {
    const Block* gap = candidate.gap;
    return std::pair(-double(movable[gap]) / double(gap->bytes), gap->address);
  });
  return idle;
}

Block* Mapper::rezone_a_page(Lane& lane) {
  for (const auto& [page, gap] : idle_pages(lane)) {
    if (page.bytes != pages_.granule() || gap->zone == for_small) continue;
    space_.make_room(2);
    Block* block = space_.cut(gap, page);
    pages_.rezone(page.address, block->zone = for_small);
    return space_.put(block, lane, block->freed_at);
  }
  return nullptr;
}

std::optional<Target> Mapper::choose_target(Lane& lane, std::size_t bytes, std::size_t overshoot) {
  const Zone zone = zone_of(bytes);
  GrowthPoints& growth_points = growth_points_of(lane);
  const auto usable = [&](const Block* block) {
    return block->is_gap_of(lane, zone) ? block->bytes : 0;
  };
  std::optional<Target> best;
  for (Block* hole : space_.holes()) {
    if (zone == for_large && hole->address == growth_points.separate) continue;
    const std::size_t before = usable(hole->before), after = usable(hole->after);
    Target target{hole, round_up(bytes - std::max(before, after), pages_.granule()),
                  before != after ? before > after : zone == for_large};
    if (target.missing + overshoot > hole->bytes) {
      if (overshoot || before + hole->bytes + after < bytes) continue;
      target.missing = hole->bytes;
    }
    if (zone == for_large && target.at_start &&
        limits::is_room_to_grow(hole->bytes, counters_.held_bytes, bytes)) {
      // The growth point lies inside the hole, once the pages before it have gone.
      if (!before && growth_points.main - hole->address >= hole->bytes) continue;
      target.growth_point = &growth_points.main;
    }
    // Among equals, large blocks grow from the bottom of the range and small ones from the top.
    if (!best || target.missing < best->missing ||
        (target.missing == best->missing && zone == for_small))
      best = target;
  }
  if (best || zone == for_large)
    return best ? best : open_growth_point(bytes, overshoot, &growth_points.main);
  return reserve_addresses(bytes) ? choose_target(lane, bytes) : best;
}

std::optional<Target> Mapper::choose_separate_target(Lane& lane, std::size_t bytes) {
  GrowthPoints& growth_points = growth_points_of(lane);
  const auto hole = std::ranges::find(space_.holes(), growth_points.separate, &Block::address);
  if (hole == space_.holes().end() || (*hole)->bytes < round_up(bytes, pages_.granule()))
    return open_growth_point(bytes, 0, &growth_points.separate);
  const Block* before = (*hole)->before;
  const std::size_t missing = bytes - (before->is_gap_of(lane, for_large) ? before->bytes : 0);
  return Target{*hole, round_up(missing, pages_.granule()), true, 0, &growth_points.separate};
}

std::optional<Target> Mapper::open_growth_point(std::size_t bytes, std::size_t overshoot,
                                                std::uintptr_t* growth_point) {
  const std::size_t missing = round_up(bytes, pages_.granule()), needed = missing + overshoot;
  const auto largest = [&] { return std::ranges::max(space_.holes(), {}, &Block::bytes); };
  if ((space_.holes().empty() || largest()->bytes < needed) && !reserve_addresses(needed))
    return std::nullopt;
  // The first half is left to whoever grows into this hole.
  Block* hole = largest();
  const std::size_t offset = hole->before->state == Block::State::edge
                                 ? 0
                                 : std::min(hole->bytes / 2, hole->bytes - needed);
  return Target{hole, missing, true, round_down(offset, pages_.granule()), growth_point};
}

bool Mapper::reserve_addresses(std::size_t bytes) {
  space_.make_room_for_range();
  const std::size_t likely =
      std::min(pages_.owner().likely_peak_bytes(), pages_.source().capacity());
  const Range range = pages_.reserve(
      bytes, std::min(limits::addresses_for(likely), pages_.source().spare_addresses()));
  if (range.bytes) space_.put_hole(space_.add_range(range));
  return range.bytes != 0;
}

Block* Mapper::fill(Lane& lane, Zone zone, const Target& target, std::span<const IdlePage> idle,
                    std::size_t fresh_bytes, std::size_t page_bytes) {
  if (fresh_bytes > headroom()) return nullptr;
  if (limits::asks_before_growing(fresh_bytes) && fresh_bytes > pages_.source().free_bytes())
    return nullptr;

  std::vector<Page> row;
  for (const auto& [page, _] : idle) row.push_back(page);
  for (std::size_t left = fresh_bytes - target.in_granules; left; left -= row.back().bytes) {
    const std::size_t count = std::max<std::size_t>((left + page_bytes / 2) / page_bytes, 1);
    const std::size_t bytes = round_up(left / count, pages_.granule());
    row.push_back({{0, bytes}, 0, zone == for_small ? small : large});
  }
  row.insert(row.end(), target.in_granules / pages_.granule(), {{0, pages_.granule()}, 0, large});
  for (Page& page : row) page.zone = zone;
  const std::size_t bytes = bytes_of(idle) + fresh_bytes;
  const std::uintptr_t address =
      target.at_start ? target.hole->address + target.offset : target.hole->end() - bytes;
  space_.make_room_for_holes(2 * idle.size() + 4);
  if (!pages_.map(address, std::move(row))) return nullptr;

  if (target.growth_point) *target.growth_point = address + bytes;
  Epoch freed_at = 0;
  for (const auto& [page, gap] : idle) {
    freed_at = std::max(freed_at, gap->freed_at);
    vacated_.add(space_.cut(gap, page));
  }
  Block* block = space_.cut(target.hole, {address, bytes});
  block->zone = zone;
  return space_.put(block, lane, freed_at);
}

Block* Mapper::add_segment(Lane& lane, Zone zone, std::size_t bytes) {
  if (bytes > headroom()) return nullptr;
  space_.make_room_for_range();
  const Range range = pages_.add_segment({{0, bytes}, 0, zone == for_small ? small : large, zone});
  return range.bytes ? space_.add_segment(range, zone, lane) : nullptr;
}

void Mapper::free_empty_ranges() noexcept {
  for (std::size_t index = space_.holes().size(); index--;) {
    Block* hole = space_.holes()[index];
    if (!AddressSpace::fills_its_range(*hole)) continue;
    pages_.free_addresses(*hole);
    space_.remove_range(space_.cut(hole, *hole));
  }
}

void Mapper::release(std::span<const IdlePage> idle, std::size_t keep_bytes) {
  for (const auto& [page, gap] : idle) {
    if (counters_.held_bytes - page.bytes < keep_bytes) continue;
    space_.make_room_for_holes(2);
    pages_.release(page);
    space_.put_hole(space_.cut(gap, page));
  }
}

}  // namespace rmm_ext
