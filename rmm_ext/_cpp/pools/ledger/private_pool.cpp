#include "pools/ledger/private_pool.hpp"

namespace rmm_ext {

bool PrivatePool::Group::serves(const Request& request, PoolKind wanted) const noexcept {
  if (stream != request.stream) return false;
  return backing ? kind == wanted && backing->is_running() : kind.region == wanted.region;
}

const PrivatePool::Segment& PrivatePool::add_segment(Entry* entry, PoolKind kind, Zone zone,
                                                     std::int64_t serial, bool extensible) {
  const auto key = std::tuple(entry->request.stream, kind, entry->backing);
  auto group = std::ranges::find(groups_, key, [](const Group& other) {
    return std::tuple(other.stream, other.kind, other.backing);
  });
  if (group == groups_.end()) group = groups_.emplace(group);
  std::tie(group->stream, group->kind, group->backing) = key;
  space_.make_room_for_range();
  extensible_.reserve(extensible_.size() + extensible);
  Segment& segment = segments_[entry->ptr];
  Block* whole =
      space_.add_segment({std::uintptr_t(entry->ptr), entry->request.bytes}, zone, *group);
  if (extensible) extensible_.push_back(&segment);
  return segment = {entry, zone, serial, whole->before, whole->after};
}

std::pair<PrivatePool::Segment*, std::size_t> PrivatePool::segment_to_extend(const Request& request,
                                                                             PoolKind kind) {
  const auto newest = std::find_if(extensible_.rbegin(), extensible_.rend(), [&](Segment* segment) {
    return group_of(*segment->first()).serves(request, kind);
  });
  if (newest == extensible_.rend()) return {};
  space_.make_room(1);
  const Block* last = (*newest)->last_edge->before;
  return {*newest, request.bytes - (last->state == Block::State::free ? last->bytes : 0)};
}

void PrivatePool::note_extension(Segment& segment, std::size_t bytes) noexcept {
  Block* added = space_.lengthen_range(segment.last_edge, bytes);
  space_.put(added, *added->lane, 0);
}

std::vector<std::uintptr_t> PrivatePool::places_to_split(const Segment& segment) {
  const Entry& entry = *segment.entry;
  std::vector<std::uintptr_t> places;
  if (entry.source != Entry::Source::pool || !entry.backing->is_running() ||
      entry.backing->kind.layout != Layout::paged)
    return places;
  const auto base = std::uintptr_t(entry.ptr);
  for (const Block* at = segment.edge->after; at != segment.last_edge; at = at->after) {
    const std::size_t start = round_up(at->address - base, 2 * MiB);
    const std::size_t end = round_down(at->end() - base, 2 * MiB);
    if (at->state != Block::State::free || end < start + limits::segment_bytes(2 * MiB)) continue;
    if (start > 0) places.push_back(base + start);
    if (end < entry.request.bytes) places.push_back(base + end);
  }
  return places;
}

void PrivatePool::split_segment(std::uintptr_t address, Entry& rest) {
  void* const ptr = reinterpret_cast<void*>(address);
  Segment& segment = std::prev(segments_.upper_bound(ptr))->second;
  Entry& entry = *segment.entry;
  space_.make_room_for_range();
  std::map<const void*, Segment> added{{ptr, segment}};
  rest.uses.reserve(1);  // for its return, which must not fail
  rest.block = entry.backing->pool.split(entry.block, address - entry.block->address);

  rest.ptr = ptr;
  rest.request.bytes = rest.block->bytes;
  rest.requested_bytes = 0;
  rest.source = entry.source;
  rest.backing = entry.backing;
  entry.request.bytes = entry.block->bytes;

  Block* first = segment.edge->after;
  while (first->end() <= address) first = first->after;
  const bool is_gap = first->state == Block::State::free;
  if (is_gap) first = space_.cut(first, {address, first->end() - address});
  Block* const last = first->before;
  space_.divide_range(first);
  if (is_gap) space_.put(first, *first->lane, 0);
  added.begin()->second.entry = &rest;
  added.begin()->second.edge = first->before;
  segment.last_edge = last->after;
  segments_.merge(added);
}

const PrivatePool::Segment* PrivatePool::segment_of(const void* ptr) const noexcept {
  const auto after = segments_.upper_bound(ptr);
  if (after == segments_.begin()) return nullptr;
  const auto& [start, segment] = *std::prev(after);
  const bool inside = std::uintptr_t(ptr) - std::uintptr_t(start) < segment.entry->request.bytes;
  return inside ? &segment : nullptr;
}

bool PrivatePool::take(Entry& entry, PoolKind kind) {
  const std::size_t bytes = entry.request.bytes;
  if (bytes > largest_request) return false;
  for (const Group& group : groups_) {
    Block* gap = group.free[zone_of(bytes)].find_any(bytes);
    if (!gap || !group.serves(entry.request, kind)) continue;
    take_from(entry, gap);
    return true;
  }
  return false;
}

void PrivatePool::take_from(Entry& entry, Block* gap) {
  cut(entry, gap, {gap->address, no_split ? gap->bytes : entry.request.bytes});
}

bool PrivatePool::take_at(Entry& entry, void* ptr) {
  const Range range{std::uintptr_t(ptr), entry.request.bytes};
  const Segment* segment = segment_of(ptr);
  if (!segment || !range.bytes) return false;
  if (const Member* backing = segment->entry->backing; backing && !backing->is_running())
    return false;
  Block* gap = segment->edge->after;
  while (gap->end() <= range.address) gap = gap->after;
  if (gap->state != Block::State::free || gap->end() < range.end()) return false;
  entry.request.stream = segment->entry->request.stream;
  entry.request.region = segment->entry->request.region;
  cut(entry, gap, range);
  return true;
}

void PrivatePool::cut(Entry& entry, Block* gap, Range range) {
  space_.make_room(2);
  entry.block = space_.cut(gap, range);
  entry.block->state = Block::State::live;
  entry.ptr = range.pointer();
  entry.request.bytes = range.bytes;
  entry.request.destination = id;
  entry.source = Entry::Source::private_pool;
  entry.backing = group_of(*entry.block).backing;
  entry.private_pool = this;
  ++blocks_;
}

void PrivatePool::give(const Entry& entry) noexcept {
  --blocks_;
  space_.put(entry.block, *entry.block->lane, 0);
}

}  // namespace rmm_ext
