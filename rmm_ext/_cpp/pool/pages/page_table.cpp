#include "pool/pages/page_table.hpp"

#include <unordered_map>
#include <utility>

#include "base/errors.hpp"

namespace rmm_ext {

namespace {

const auto* find_around(const auto& by_address, std::uintptr_t address) noexcept {
  const auto after = by_address.upper_bound(address);
  const auto* last = after == by_address.begin() ? nullptr : &std::prev(after)->second;
  return last && address < last->end() ? last : nullptr;
}

// Made before a driver call, so that nothing can fail after it.
template <class Map>
typename Map::node_type spare_node() {
  Map map;
  map[0];
  return map.extract(0);
}

void insert(auto& by_address, auto node, const auto& value) noexcept {
  node.key() = value.address;
  node.mapped() = value;
  by_address.insert(std::move(node));
}

}  // namespace

const Page* PageTable::page_at(std::uintptr_t address) const noexcept {
  return find_around(pages_, address);
}

bool PageTable::contains(const void* ptr) const noexcept {
  return find_around(ranges_, reinterpret_cast<std::uintptr_t>(ptr));
}

Range PageTable::reserve(std::size_t needed, std::size_t wanted) {
  auto node = spare_node<decltype(ranges_)>();
  for (;; wanted /= 2) {
    const std::size_t bytes = round_up(std::max(needed, wanted), granule_);
    if (const Range range{source_->reserve(bytes), bytes}; range.address) {
      insert(ranges_, std::move(node), range);
      return range;
    }
    if (wanted <= needed) return {};
  }
}

void PageTable::free_addresses(Range range) noexcept {
  ranges_.erase(range.address);
  source_->free_addresses(range);
}

Range PageTable::add_segment(Page page) {
  auto for_range = spare_node<decltype(ranges_)>();
  auto for_page = spare_node<decltype(pages_)>();
  if (!source_->create_segment(page)) return {};
  insert(ranges_, std::move(for_range), Range(page));
  insert(pages_, std::move(for_page), page);
  note_created(page);
  ++counters_.driver_calls;
  owner_.mapping_changed(page, true);
  return page;
}

bool PageTable::map(std::uintptr_t address, std::vector<Page> row) {
  source_->divide(row);
  const std::vector<Page> before = row;
  std::map<std::uintptr_t, Page> added;
  for (Page& page : row) added[page.address = std::exchange(address, address + page.bytes)];
  if (!source_->map(row)) return false;

  for (const Page& page : before) {
    if (!page.handle) continue;
    pages_.erase(page.address);
    owner_.mapping_changed(page, false);
    ++counters_.page_moves;
    ++second_mappings_;
    ++layout_;
  }
  for (auto was = before.begin(); const Page& page : row) {
    if (!was++->handle) note_created(page);
    ++counters_.driver_calls;
    added[page.address] = page;
    owner_.mapping_changed(page, true);
  }
  pages_.merge(added);
  return true;
}

void PageTable::note_created(const Page& page) noexcept {
  counters_.held_bytes += page.bytes;
  counters_.peak_held_bytes = std::max(counters_.peak_held_bytes, counters_.held_bytes);
  counters_.largest_page = std::max(counters_.largest_page, page.bytes);
  if (page.created_for == small) counters_.small_page_bytes += page.bytes;
  ++counters_.driver_calls;
  owner_.page_created(page);
}

bool PageTable::map_again(std::uintptr_t address, std::vector<Page> row) {
  for (Page& page : row) page.address = std::exchange(address, address + page.bytes);
  if (!source_->map(row)) return false;
  counters_.page_moves += row.size();
  second_mappings_ += row.size();
  counters_.driver_calls += row.size();
  return true;
}

void PageTable::readdress(std::uintptr_t from, std::uintptr_t to) noexcept {
  auto node = pages_.extract(from);
  node.key() = node.mapped().address = to;
  pages_.insert(std::move(node));
  rezone(to, for_large);
}

void PageTable::rezone(std::uintptr_t address, Zone zone) noexcept {
  pages_.find(address)->second.zone = zone;
  ++layout_;
}

void PageTable::update_addresses(std::span<Page> copies) const {
  std::unordered_map<unsigned long long, Page*> moved;
  for (Page& copy : copies) {
    const auto there = pages_.find(copy.address);
    if (there == pages_.end() || there->second.handle != copy.handle) {
      moved[copy.handle] = &copy;
    } else {
      copy = there->second;
    }
  }
  if (moved.empty()) return;
  for (const auto& [_, page] : pages_)
    if (const auto copy = moved.find(page.handle); copy != moved.end()) *copy->second = page;
}

void PageTable::unmap_vacated(Range range) {
  source_->unmap(range);
  --second_mappings_;
  ++counters_.driver_calls;
}

void PageTable::release(Page page) {
  source_->release(page);
  forget(page);
}

void PageTable::release_rows() {
  while (!pages_.empty()) {
    Range row = pages_.begin()->second;
    for (auto next = ++pages_.begin();
         next != pages_.end() && next->first == row.end() && !starts_a_range(next->first); ++next)
      row.bytes += next->second.bytes;
    release_row(row);
  }
}

void PageTable::release_row(Range row) {
  source_->unmap(row);
  for (auto at = pages_.find(row.address); at != pages_.end() && at->first < row.end();) {
    const Page page = (at++)->second;
    source_->discard(page);
    forget(page);
  }
}

void PageTable::forget(Page page) noexcept {
  pages_.erase(page.address);
  counters_.held_bytes -= page.bytes;
  if (page.created_for == small) counters_.small_page_bytes -= page.bytes;
  counters_.driver_calls += 2;
  owner_.page_released(page);
  owner_.mapping_changed(page, false);
}

void PageTable::release_everything() {
  while (!pages_.empty()) release(pages_.begin()->second);
  while (!ranges_.empty()) free_addresses(ranges_.begin()->second);
}

void PageTable::grant_access(int accessor) {
  for (const auto& [_, page] : pages_) source_->grant_access(page, accessor);
}

std::vector<Page> PageTable::mark_exported(Range range) {
  std::vector<Page> exported;
  auto at = pages_.upper_bound(range.address);
  if (at != pages_.begin()) --at;
  for (; at != pages_.end() && at->first < range.end(); ++at) {
    if (at->second.end() <= range.address) continue;
    at->second.exported = true;
    exported.push_back(at->second);
  }
  return exported;
}

void PageTable::check_invariants() const {
  std::size_t bytes = 0;
  for (const auto& [_, page] : pages_) bytes += page.bytes;
  invariant(bytes == counters_.held_bytes, "pages add up to the held bytes");
}

}  // namespace rmm_ext
