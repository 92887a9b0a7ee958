// The ledger's blocks and the pools' pages, as PyTorch's segments and blocks.
#include <set>

#include "bindings/api.h"
#include "pools/ledger/ledger.hpp"

namespace rmm_ext {
namespace {

char* start_of(const auto& span) { return static_cast<char*>(span.ptr); }
char* end_of(const auto& span) { return start_of(span) + span.bytes; }
constexpr auto by_address = [](const auto& a, const auto& b) { return start_of(a) < start_of(b); };

// The first of the sorted, disjoint spans that ends after `address`.
auto first_reaching(const auto& spans, char* address) {
  return std::ranges::partition_point(spans,
                                      [&](const auto& span) { return end_of(span) <= address; });
}

bool overlaps(const auto& spans, const rmm_ext_block& block) {
  const auto first = first_reaching(spans, start_of(block));
  return first != spans.end() && start_of(*first) < end_of(block);
}

rmm_ext_segment as_segment(const Entry& entry, Size size, std::int64_t serial) {
  const PoolId pool = entry.request.destination;
  return {entry.ptr,
          entry.request.bytes,
          entry.request.stream,
          {pool.first, pool.second},
          serial,
          size == small,
          false};
}

rmm_ext_segment as_segment(const PrivatePool::Segment& segment) {
  return as_segment(*segment.entry, segment.size(), segment.serial);
}

// The mapped runs of a pool, less what the sorted `taken` segments cover.
void add_runs(const std::vector<Block>& blocks, const std::vector<rmm_ext_segment>& taken,
              bool is_paged, std::vector<rmm_ext_segment>& runs) {
  for (auto block = blocks.begin(); block != blocks.end();) {
    const Block& first = *block;
    std::uintptr_t end_address = first.address;
    for (bool goes_on = true; goes_on && block != blocks.end() && block->address == end_address &&
                              block->zone == first.zone;
         ++block) {
      end_address = block->end();
      goes_on = is_paged || block->after->state != Block::State::edge;
    }
    char* start = static_cast<char*>(first.pointer());
    char* const end = start + (end_address - first.address);
    for (auto next = first_reaching(taken, start); start < end; start = end_of(*next++)) {
      const bool interrupted = next != taken.end() && start_of(*next) < end;
      if (char* stop = interrupted ? start_of(*next) : end; stop > start)
        runs.push_back(
            {start, std::size_t(stop - start), nullptr, {}, 0, first.zone == for_small, is_paged});
      if (!interrupted) break;
    }
  }
}

rmm_ext_block as_block(const Event& event, int device,
                       rmm_ext_block_state state = RMM_EXT_BLOCK_LIVE) {
  const std::size_t bytes = event.request.bytes;
  const PoolId pool = event.request.destination;
  const std::size_t requested = event.requested_bytes ? event.requested_bytes : bytes;
  return {event.ptr, bytes,      requested, event.request.stream, device, {pool.first, pool.second},
          state,     event.paged};
}

rmm_ext_segment segment_around(const Entry& entry) {
  if (entry.source == Entry::Source::private_pool)
    return as_segment(*entry.private_pool->segment_of(entry.ptr));
  rmm_ext_segment segment = as_segment(entry, size_of(entry.request.bytes), 0);
  if (!entry.backing || entry.backing->kind.layout == Layout::paged) return segment;
  if (const Page* page = entry.backing->pool.page_at(std::uintptr_t(entry.ptr))) {
    segment.ptr = page->pointer();
    segment.bytes = page->bytes;
  }
  return segment;
}

std::atomic<void (*)(rmm_ext_change, const rmm_ext_block*)> observer;

void tell_observer(const Event& event) noexcept {
  using enum Event::Kind;
  constexpr std::pair<Event::Kind, rmm_ext_change> changes[] = {
      {freed, RMM_EXT_FREE_COMPLETED},
      {segment_taken, RMM_EXT_SEGMENT_TAKEN},
      {segment_returned, RMM_EXT_SEGMENT_RETURNED},
      {segment_paused, RMM_EXT_SEGMENT_PAUSED},
      {segment_resumed, RMM_EXT_SEGMENT_RESUMED},
      {page_mapped, RMM_EXT_PAGE_MAPPED},
      {page_unmapped, RMM_EXT_PAGE_UNMAPPED}};
  const auto observe = observer.load();
  if (!observe || (event.kind == freed && event.request.client != Client::torch)) return;
  const rmm_ext_block where = as_block(event, event.device);
  Event::Kind happened = event.kind;
  if (!event.paged && happened == page_mapped) happened = segment_taken;
  if (!event.paged && happened == page_unmapped) happened = segment_returned;
  for (const auto& [kind, change] : changes)
    if (kind == happened) observe(change, &where);
}

}  // namespace
}  // namespace rmm_ext

using namespace rmm_ext;

bool rmm_ext_find_block(const void* ptr, rmm_ext_block* block) {
  return Ledger::find(ptr, [&](int device, Entry& entry) {
    *block = as_block(entry.event(Event::Kind::allocated), device);
  });
}

bool rmm_ext_find_segment(const void* ptr, rmm_ext_segment* segment) {
  return Ledger::find(ptr, [&](int, Entry& entry) { *segment = segment_around(entry); });
}

void rmm_ext_observe(void (*observe)(rmm_ext_change, const rmm_ext_block*)) {
  observer = observe;
  if (observe) return add_listener(tell_observer);
  remove_listener(tell_observer);
}

std::vector<rmm_ext_segment> rmm_ext_snapshot(int device) {
  std::vector<rmm_ext_segment> segments, runs;
  std::vector<rmm_ext_block> blocks, others;
  Ledger& ledger = Ledger::of(device);
  Device::Guard guard(ledger.device);
  for (const auto& [_, pool] : ledger.private_pools.all())
    for (const auto& [_, segment] : pool->segments()) segments.push_back(as_segment(segment));
  const auto add = [&](const Entry& entry, rmm_ext_block_state state) {
    if (!entry.is_segment())
      blocks.push_back(as_block(entry.event(Event::Kind::allocated), device, state));
    if (entry.source != Entry::Source::foreign || entry.backing) return;
    segments.emplace_back(segment_around(entry)).pool = {};
  };
  ledger.live().for_each([&](const Entry& entry) { add(entry, RMM_EXT_BLOCK_LIVE); });
  std::set<const Entry*> pending;
  ledger.pending.for_each([&](const Entry& entry) { pending.insert(&entry); });
  for (const Entry* entry : pending) add(*entry, RMM_EXT_BLOCK_AWAITING_STREAMS);
  for (const auto& freed : ledger.captured.all()) add(*freed.entry, RMM_EXT_BLOCK_AWAITING_STREAMS);
  std::ranges::sort(segments, by_address);
  std::ranges::sort(blocks, by_address);

  for (const auto& member : ledger.members.all()) {
    const std::vector<Block> mapped = member->blocks();
    add_runs(mapped, segments, member->kind.layout == Layout::paged, runs);
    for (const Block& block : mapped) {
      if (block.state != Block::State::live || Member::client_of(block) != Client::other) continue;
      const rmm_ext_block other = as_block(
          {Event::Kind::allocated, block.pointer(), {block.bytes, block.stream, Client::other}},
          device, RMM_EXT_BLOCK_OTHER_LIBRARY);
      // A resource on top of our pool may have cut PyTorch's blocks out of it.
      if (!overlaps(blocks, other) && !overlaps(segments, other)) others.push_back(other);
    }
  }
  segments.insert(segments.end(), runs.begin(), runs.end());
  blocks.insert(blocks.end(), others.begin(), others.end());
  std::ranges::sort(segments, by_address);
  std::ranges::sort(blocks, by_address);
  auto block = blocks.begin();
  for (rmm_ext_segment& segment : segments)
    while (block != blocks.end() && start_of(*block) < end_of(segment))
      segment.blocks.push_back(*block++);
  return segments;
}
