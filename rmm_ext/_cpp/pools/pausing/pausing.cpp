#include "pools/pausing/pausing.hpp"

#include "pools/pausing/resume_layout.hpp"

namespace rmm_ext {

// Also tells whether the last block visited lies in the same reserved range.
void Pausing::for_each_needed(auto visit) const {
  bool follows = false;
  space_.for_each([&](const Block& block) {
    follows &= block.before->state != Block::State::edge;
    if (block.state == Block::State::live ||
        (block.state == Block::State::free && block.lane->graph))
      visit(block, std::exchange(follows, true));
  });
}

std::vector<Range> Pausing::needed_ranges() const {
  std::vector<Range> ranges;
  for_each_needed([&](const Block& block, bool follows) {
    const std::uintptr_t start = round_down(block.address, pages_.granule());
    if (!follows || start > ranges.back().end()) ranges.push_back({start, 0});
    ranges.back().bytes = round_up(block.end(), pages_.granule()) - ranges.back().address;
  });
  std::ranges::sort(ranges, {}, &Range::address);
  return ranges;
}

std::size_t Pausing::needed_bytes() const noexcept {
  std::size_t bytes = 0;
  std::uintptr_t counted_to = 0;
  for_each_needed([&](const Block& block, bool follows) {
    const std::uintptr_t start = round_down(block.address, pages_.granule());
    const std::uintptr_t from = follows ? std::max(start, counted_to) : start;
    counted_to = round_up(block.end(), pages_.granule());
    bytes += counted_to - from;
  });
  return bytes;
}

bool Pausing::needs_pages() const noexcept {
  return pool_.counters().live_bytes || pool_.serves_a_graph();
}

void Pausing::release_pages_outside(const std::vector<Range>& kept) {
  const auto is_kept = [&](const Page& page) {
    const auto next = std::ranges::upper_bound(kept, page.address, {}, &Range::end);
    return next != kept.end() && next->address < page.end();
  };
  std::vector<std::pair<Block*, Range>> rows;
  for (Lane& lane : lanes_.all()) {
    if (lane.graph) continue;
    for (const auto& [page, gap] : mapper_.idle_pages(lane)) {  // last first, in each gap
      if (is_kept(page)) continue;
      if (rows.empty() || rows.back().first != gap || rows.back().second.address != page.end())
        rows.push_back({gap, {}});
      rows.back().second = {page.address, rows.back().second.bytes + page.bytes};
    }
  }
  space_.make_room_for_holes(2 * rows.size());
  for (const auto& [gap, row] : rows) {
    pages_.release_row(row);
    space_.put_hole(space_.cut(gap, row));
  }
  pool_.note_pages_taken();
}

bool Pausing::start_resume(bool may_split_blocks) {
  const std::size_t total = needed_bytes();
  if (total > mapper_.headroom()) return false;
  ResumeLayout layout(pages_.source().capacity(), pages_.granule(),
                      may_split_blocks && pool_.layout == Layout::paged);
  for_each_needed([&](const Block& block, bool follows) { layout.add(block, follows); });

  // In rows that double in length, so that one is being filled while the next is created.
  const std::vector<Page>& pages = layout.pages();
  std::size_t done = 0;
  for (auto first = pages.begin(), last = first; first != pages.end(); first = last) {
    Range row = *last++;
    for (; last != pages.end() && last->address == row.end() && (!contents || row.bytes < done) &&
           !pages_.starts_a_range(last->address);
         ++last)
      row.bytes += last->bytes;
    if (!pages_.map(row.address, {first, last})) return false;
    if (contents) contents->start_restoring(row);
    done += row.bytes;
  }
  return true;
}

// Within a gap the last part comes first, so that cutting them out leaves its record on the rest.
void Pausing::find_bare_gaps() {
  const auto& pages = pages_.pages();
  const auto add_parts_of = [&](Block* gap) {
    std::uintptr_t end = gap->end();
    for (auto page = std::make_reverse_iterator(pages.lower_bound(end));
         page != pages.rend() && page->second.end() > gap->address; ++page) {
      if (page->second.end() < end)
        bare_gaps_.push_back({gap, {page->second.end(), end - page->second.end()}});
      end = page->first;
    }
    if (gap->address < end) bare_gaps_.push_back({gap, {gap->address, end - gap->address}});
  };
  bare_gaps_.clear();
  for (const Lane& lane : lanes_.all())
    for (const FreeIndex& index : lane.free) index.for_each(0, add_parts_of);
  space_.make_room_for_holes(2 * bare_gaps_.size());
}

void Pausing::finish_resume() noexcept {
  for (const auto& [gap, bare] : std::exchange(bare_gaps_, {}))
    space_.put_hole(space_.cut(gap, bare));
  if (pool_.layout != Layout::paged) mapper_.free_empty_ranges();
}

}  // namespace rmm_ext
