#include "pool/placement/stitches.hpp"

#include <unordered_set>

#include "base/errors.hpp"

namespace rmm_ext {

Block* Stitches::reuse_kept(Lane& lane, std::size_t bytes) noexcept {
  const auto found = std::ranges::find_if(kept_, [&](const Stitch* stitch) {
    return stitch->block->bytes == bytes && stitch->block->lane == &lane;
  });
  if (found == kept_.end()) return nullptr;
  Stitch& stitch = **found;
  kept_.erase(found);
  stitch.used_at = ++uses_;
  return space_.put(stitch.block, lane, stitch.block->freed_at);
}

Block* Stitches::reuse(Lane& lane, std::size_t bytes, std::uint64_t signature) {
  if (lane.captured() || lane.free_bytes() < bytes) return nullptr;
  const auto serves = [&](auto& address_and_stitch) {
    Stitch& stitch = address_and_stitch.second;
    return stitch.block->bytes == bytes && !stitch.lent && find_homes(stitch, lane);
  };
  const auto hint = by_signature_.find(signature);
  auto found = hint == by_signature_.end() ? all_.end() : all_.find(hint->second);
  if (found == all_.end() || !serves(*found)) {
    if ((found = std::ranges::find_if(all_, serves)) == all_.end()) return nullptr;
    if (by_signature_.size() > limits::remembered_signatures) by_signature_.clear();
    by_signature_[signature] = found->first;
  }
  space_.make_room(2 * found->second.runs.size() + 1);
  return lend(found->second, lane);
}

Block* Stitches::make(Lane& lane, std::size_t bytes, std::uint64_t signature,
                      std::span<const IdlePage> idle) {
  std::vector<Page> row;
  std::size_t row_bytes = 0;
  while (row_bytes < bytes) row_bytes += row.emplace_back(idle[row.size()].page).bytes;

  // At the top of the range, out of the way of gaps that grow.
  const auto fits = [&](const Block* hole) { return hole->bytes >= row_bytes; };
  const auto& holes = space_.holes();
  if (std::ranges::none_of(holes, fits) && !mapper_.reserve_addresses(row_bytes)) return nullptr;
  Block* hole = *std::find_if(holes.rbegin(), holes.rend(), fits);
  const std::uintptr_t start = hole->end() - row_bytes;

  std::map<std::uintptr_t, Stitch> made;
  Stitch& stitch = made[start];
  stitch.pages = std::move(row);
  stitch.layout = pages_.layout() - 1;
  find_homes(stitch, lane);
  by_signature_[signature] = start;
  kept_.reserve(std::bit_ceil(all_.size() + 1));
  space_.make_room_for_holes(2 * stitch.runs.size() + 4);
  if (!pages_.map_again(start, stitch.pages)) return nullptr;
  stitch.block = space_.cut(hole, {start, row_bytes});
  stitch.block->state = Block::State::stitched;
  stitch.block->zone = exclusive;
  stitch.tail = row_bytes > bytes ? space_.split(stitch.block, bytes) : nullptr;
  mappings_ += stitch.pages.size();
  all_.merge(made);
  return lend(stitch, lane);
}

// Since the stitch last served, some of its pages may have got new homes.
void Stitches::follow_moves(Stitch& stitch) const {
  pages_.update_addresses(stitch.pages);
  std::vector<Page> homes = stitch.pages;
  std::ranges::sort(homes, {}, &Page::address);
  std::vector<Run> runs;
  for (const Page* last = nullptr; const Page& page : homes) {
    // Gaps of two zones or reserved ranges do not merge, so none would contain a run across them.
    if (!last || last->end() != page.address || last->zone != page.zone ||
        pages_.starts_a_range(page.address))
      runs.push_back({{page.address, 0}, nullptr});
    runs.back().bytes += page.bytes;
    last = &page;
  }
  stitch.runs = std::move(runs);
  stitch.layout = pages_.layout();
}

// Whether every page lies idle in the lane.
bool Stitches::find_homes(Stitch& stitch, const Lane& lane) const {
  if (stitch.layout != pages_.layout()) follow_moves(stitch);
  std::size_t found = 0;
  for (const FreeIndex& index : lane.free)
    index.for_each(pages_.granule(), [&](Block* gap) {
      auto run = std::ranges::lower_bound(stitch.runs, gap->address, {}, &Run::address);
      for (; run != stitch.runs.end() && run->end() <= gap->end(); ++run, ++found) run->block = gap;
    });
  return found == stitch.runs.size();
}

// From the top down, so that each gap's record stays on what remains of it.
Block* Stitches::lend(Stitch& stitch, Lane& lane) noexcept {
  for (auto run = stitch.runs.rbegin(); run != stitch.runs.rend(); ++run) {
    run->block = space_.cut(run->block, *run);
    run->block->state = Block::State::stitched;
  }
  stitch.lent = true;
  stitch.used_at = ++uses_;
  announce(stitch);
  return space_.put(stitch.block, lane, 0);
}

void Stitches::take_back(Block* block, Lane& heir, Epoch freed_at) noexcept {
  Stitch& stitch = all_.find(block->address)->second;
  block->state = Block::State::stitched;
  block->freed_at = freed_at;
  block->lane = &heir;
  if (limits::keeps_pages(stitch.runs.size())) return kept_.push_back(&stitch);
  send_home(stitch, heir);
}

void Stitches::return_kept_pages() noexcept {
  for (Stitch* stitch : kept_) send_home(*stitch, *stitch->block->lane);
  kept_.clear();
}

void Stitches::send_home(Stitch& stitch, Lane& heir) noexcept {
  for (const Run& run : stitch.runs) space_.put(run.block, heir, stitch.block->freed_at);
  stitch.lent = false;
  announce(stitch);
}

// To listeners, a page is only where blocks reach it.
void Stitches::announce(const Stitch& stitch) const noexcept {
  if (!pages_.owner().follows_mappings()) return;
  for (std::uintptr_t address = stitch.block->address; const Page& home : stitch.pages) {
    const Range place{std::exchange(address, address + home.bytes), home.bytes};
    pages_.owner().mapping_changed(stitch.lent ? home : place, false);
    pages_.owner().mapping_changed(stitch.lent ? place : home, true);
  }
}

void Stitches::dissolve_if(const auto& chosen) {
  return_kept_pages();
  for (auto at = all_.begin(); at != all_.end();) {
    const auto stitch = at++;
    if (!chosen(stitch->second)) continue;
    dissolve(stitch->second);
    all_.erase(stitch);
  }
}

void Stitches::dissolve_all() {
  dissolve_if([](const Stitch&) { return true; });
}

void Stitches::dissolve_oldest() {
  while (mappings_ > limits::second_mappings_kept) {
    std::uint64_t oldest = uses_;
    for (const auto& [_, stitch] : all_) oldest = std::min(oldest, stitch.used_at);
    dissolve_if([&](const Stitch& stitch) { return stitch.used_at == oldest; });
  }
}

void Stitches::dissolve_at(std::uintptr_t address) {
  dissolve_if(
      [&](const Stitch& stitch) { return address - stitch.block->address < stitch.block->bytes; });
}

void Stitches::dissolve_those_with(std::span<const Page> pages) {
  std::unordered_set<unsigned long long> handles;
  for (const Page& page : pages) handles.insert(page.handle);
  dissolve_if([&](const Stitch& stitch) {
    return std::ranges::any_of(stitch.pages,
                               [&](auto& page) { return handles.contains(page.handle); });
  });
}

void Stitches::dissolve(Stitch& stitch) {
  Block* const block = stitch.block;
  space_.make_room(stitch.pages.size());
  mappings_ -= stitch.pages.size();
  const auto vacate_first = [&](Block* row, std::size_t bytes) {
    Block* rest = bytes < row->bytes ? space_.split(row, bytes) : nullptr;
    vacated_.add(row);
    return rest;
  };
  if (!stitch.lent) {
    if (stitch.tail) space_.absorb_next(block);
    for (Block* rest = block; const Page& page : stitch.pages)
      rest = vacate_first(rest, page.bytes);
    return;
  }
  Epoch freed_at = 0;
  for (const Run& run : stitch.runs) {
    freed_at = std::max(freed_at, run.block->freed_at);
    for (Block* rest = run.block; rest;)
      rest = vacate_first(rest, pages_.pages().find(rest->address)->second.bytes);
  }
  for (std::uintptr_t place = block->address; const Page& page : stitch.pages)
    pages_.readdress(page.address, std::exchange(place, place + page.bytes));
  block->zone = for_large;
  if (!stitch.tail) return;
  stitch.tail->zone = for_large;
  space_.put(stitch.tail, *block->lane, freed_at);
}

std::vector<const Block*> Stitches::idle_blocks() const {
  std::vector<const Block*> idle;
  for (const auto& [_, stitch] : all_) {
    if (stitch.lent && stitch.block->state != Block::State::live) idle.push_back(stitch.block);
    if (stitch.lent && stitch.tail) idle.push_back(stitch.tail);
  }
  return idle;
}

void Stitches::check_invariants() const {
  for (const auto& [_, stitch] : all_) {
    const bool in_use =
        stitch.block->state == Block::State::live || std::ranges::count(kept_, &stitch);
    invariant(stitch.lent == in_use, "a stitch has its pages only while it is live or kept");
  }
}

}  // namespace rmm_ext
