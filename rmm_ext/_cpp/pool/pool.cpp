#include "pool/pool.hpp"

namespace rmm_ext {

Pool::Pool(PoolOwner& owner, Streams& streams, const Captures& captures,
           std::unique_ptr<PageSource> source, Layout layout)
    : layout(layout),
      streams_(streams),
      captures_(captures),
      pages_(owner, counters_, std::move(source)) {}

Block* Pool::allocate(std::size_t requested, CUstream stream, PoolId graph) {
  if (requested > largest_request) [[unlikely]]
    return nullptr;
  const std::size_t bytes = round_up(requested, block_alignment);
  Lane& lane = lanes_.of(stream, graph);
  if (size_of(bytes) == large) repeats_.note(bytes, counters_.large_live_bytes);
  Block* gap = lane.free[zone_of(bytes)].find(bytes);
  if (!gap) [[unlikely]] {
    gap = find_gap(lane, stream, bytes);
    if (!gap) return nullptr;
  }
  if (gap->bytes != bytes) space_.make_room(1);  // never for a stitch, which must be taken
  return take(gap, bytes, lane, stream);
}

inline Block* Pool::take(Block* gap, std::size_t bytes, Lane& lane, CUstream stream) noexcept {
  Block* block = space_.take(gap, bytes);
  block->state = Block::State::live;
  block->lane = &lane;
  block->stream = stream;
  lane.live_bytes += bytes;
  lane.loans = {};
  counters_.live_bytes += bytes;
  counters_.peak_live_bytes = std::max(counters_.peak_live_bytes, counters_.live_bytes);
  if (size_of(bytes) == large) counters_.large_live_bytes += bytes;
  return block;
}

Block* Pool::extend(Block* block, std::size_t requested, CUstream stream, PoolId graph) {
  if (layout != Layout::paged || requested > mapper_.cap()) return nullptr;
  Lane& lane = lanes_.of(stream, graph);
  if (block && (block->lane != &lane || block->after->state != Block::State::hole)) return nullptr;
  stitches_.return_kept_pages();
  forget_old_lanes(lane);
  std::vector<IdlePage> idle;
  if (moves_pages())
    for (Block* gap : lending_.gaps_in_reach(lane)) mapper_.add_idle_pages(gap, idle);
  std::erase_if(idle, [](const IdlePage& candidate) { return candidate.page.exported; });
  gap_maker_.keep_within_mappings(idle);

  const std::size_t bytes = round_up(requested, pages_.granule()), overshoot = largest_of(idle);
  const auto target = block ? Target{block->after, bytes, true}
                            : mapper_.open_growth_point(bytes, overshoot, nullptr);
  if (!target || target->hole->bytes < bytes + overshoot) return nullptr;
  Block* gap = gap_maker_.fill(lane, *target, idle, load());
  if (!gap) return nullptr;
  Block* added = take(gap, gap->bytes, lane, stream);
  if (!block) return added;
  space_.absorb_next(block);
  return block;
}

Block* Pool::split(Block* block, std::size_t bytes) {
  stitches_.dissolve_at(block->address);
  space_.make_room(1);
  return space_.split(block, bytes);
}

void Pool::deallocate(Block* block, CUstream stream, bool stream_is_alive) noexcept {
  Lane& lane = lanes_.after_free(*block, stream);
  if (!lane.always_covered) [[unlikely]]
    lanes_.cover(lane, stream, stream_is_alive);
  block->lane->live_bytes -= block->bytes;
  counters_.live_bytes -= block->bytes;
  if (size_of(block->bytes) == large) {
    counters_.large_live_bytes -= block->bytes;
    has_freed_ = true;
  }
  if (block->zone != exclusive || layout == Layout::dedicated) [[likely]] {
    space_.put(block, lane, fences_.stamp_free());
    return;
  }
  // The stream that frees a stitch has no claim to its tail, unless it is the one that took it.
  const bool took_it = &lane == block->lane;
  stitches_.take_back(block, took_it ? lane : lanes_.unowned(), fences_.stamp_free());
}

// The lane has no gap that fits. The cheapest ways of getting one come first, and none here waits.
[[gnu::noinline]] Block* Pool::find_gap(Lane& lane, CUstream stream, std::size_t bytes) {
  if (Block* gap = stitches_.reuse_kept(lane, bytes)) return gap;
  stitches_.return_kept_pages();
  if (Block* gap = find_own(lane, bytes)) return gap;
  forget_old_lanes(lane);

  // A fence, a wait or an unmap would invalidate a capture.
  const bool may_wait = !lane.captured() && !captures_.any() && !streams_.is_capturing(stream);
  if (may_wait && lane.id && fences_.is_uncovered(lane.id)) fences_.cover(stream, lane.id);
  if (layout == Layout::dedicated) {
    if (may_wait && lanes_.any_gap()) release_idle_pages(0);  // nothing else would use them
    return mapper_.add_segment(lane, exclusive, round_up(bytes, pages_.granule()));
  }
  // Record the fence now, so that it has been reached when the settled gaps run out.
  if (may_wait && lending_.could_gain_from_a_fence(lane)) {
    // PyTorch's allocator waits for the whole device when it is full, so a program may count on it.
    const bool is_full = bytes > mapper_.headroom();
    if (!is_full || !fences_.advance_for_device()) fences_.advance();
  }
  const bool is_large_and_eager = size_of(bytes) == large && !lane.captured();
  if (Block* gap = borrow(lane, bytes, is_large_and_eager)) {
    if (is_large_and_eager && gap->lane->role == Lane::Role::stream)
      repeats_.note_loan(counters_.page_moves);
    return gap;
  }
  if (counters_.live_bytes + bytes > mapper_.cap() &&
      counters_.live_bytes + bytes > counters_.held_bytes)
    return nullptr;
  lanes_.drop_unused(lane);
  stitches_.dissolve_oldest();
  if (may_wait) recycle_addresses();
  if (is_large_and_eager) {
    const bool grows = policy::grows_before_remapping(load(), bytes, bytes);
    lending_.adopt_up_to(lane, grows ? 0 : limits::bytes_to_adopt(bytes));
  }
  if (Block* gap = find_own(lane, bytes)) return gap;  // merged, or a stitch's tail
  if (size_of(bytes) == small && layout == Layout::paged)
    if (Block* gap = find_small_page(lane, may_wait)) return gap;
  if (Block* gap = make_gap(lane, bytes, Pressure::none)) {
    if (is_large_and_eager && policy::is_settling(load())) repeats_.forget_loans();
    return gap;
  }
  return find_gap_without_growing(lane, stream, bytes, may_wait);
}

// Tries idle memory, then a stream wait, then a wait on the host.
Block* Pool::find_gap_without_growing(Lane& lane, CUstream stream, std::size_t bytes,
                                      bool may_wait) {
  const bool is_small = size_of(bytes) == small;
  const auto with_idle_memory = [&](Pressure pressure) {
    if (Block* gap = borrow(lane, bytes, false)) return gap;
    if (!lane.captured()) lending_.adopt_all(lane);
    if (Block* gap = find_own(lane, bytes)) return gap;
    if (is_small)
      if (Block* gap = mapper_.rezone_a_page(lane)) return gap;
    return make_gap(lane, bytes, pressure);
  };
  const auto after_a_stream_wait = [&](Pressure pressure) {
    if (may_wait) counters_.stream_waits += lending_.order_after_frees(lane, stream);
    return with_idle_memory(pressure);
  };
  if (Block* gap = with_idle_memory(Pressure::cannot_grow)) return gap;
  if (Block* gap = after_a_stream_wait(Pressure::cannot_grow)) return gap;
  stitches_.dissolve_all();  // for their tails
  if (Block* gap = after_a_stream_wait(Pressure::last_resort)) return gap;

  if (may_wait && counters_.live_bytes + bytes <= mapper_.ask_reachable_bytes() &&
      !(is_small && all_gaps_are_slivers(lane))) {
    release_idle_pages(is_small ? excess(counters_.held_bytes, policy::exchanged_bytes) : 0);
    if (Block* gap = with_idle_memory(Pressure::last_resort)) return gap;
  }
  // A small block on a large page may pin it for long, so this comes last.
  if (!is_small) return nullptr;
  if (Block* gap = lane.free[for_large].find_any(bytes)) return gap;
  return lending_.find(lane, for_large, bytes, {});
}

// Whether the lane has room for a small block only where a host wait would free no page.
bool Pool::all_gaps_are_slivers(const Lane& lane) const {
  return lane.free[for_large].find_any(MiB) && mapper_.idle_pages(lane).empty();
}

Block* Pool::find_own(Lane& lane, std::size_t bytes) {
  Block* gap = lane.free[zone_of(bytes)].find_any(bytes);
  if (gap || size_of(bytes) == small) return gap;
  if ((gap = lane.free[for_small].find_any(bytes))) return gap;
  return stitches_.reuse(lane, bytes, repeats_.signature());
}

Block* Pool::borrow(Lane& lane, std::size_t bytes, bool may_settle) {
  policy::Load now = load();
  if (!may_settle) now.has_borrowed = false;
  Block* gap = lending_.find(lane, zone_of(bytes), bytes, now);
  if (gap || size_of(bytes) == small) return gap;
  return lending_.find(lane, for_small, bytes, now);
}

// Small blocks have pages of the smallest size, since one that lives long would pin a large page.
// Null if the pool is to grow, perhaps after it has given larger pages back.
Block* Pool::find_small_page(Lane& lane, bool may_fence) {
  const policy::Load now = load();
  const bool prefers_to_grow = policy::grows_for_small_blocks(now);
  const bool has_grown = now.held > round_up(options.initial_bytes, pages_.granule());
  if (lane.captured() || (prefers_to_grow && has_grown)) return nullptr;
  lending_.adopt_up_to(lane, limits::bytes_to_adopt(policy::exchanged_bytes));
  if (Block* gap = mapper_.rezone_a_page(lane)) return gap;
  if (may_fence && !prefers_to_grow) release_settled_pages(lane, policy::exchanged_bytes);
  return nullptr;
}

Block* Pool::make_gap(Lane& lane, std::size_t bytes, Pressure pressure) {
  if (layout == Layout::segments) {
    const bool is_tight = pressure == Pressure::last_resort;
    return mapper_.add_segment(
        lane, zone_of(bytes),
        is_tight ? round_up(bytes, pages_.granule()) : limits::segment_bytes(bytes));
  }
  if (size_of(bytes) == small) {
    const std::optional<Target> target = mapper_.choose_target(lane, bytes);
    if (!target) return nullptr;
    return mapper_.fill(lane, for_small, *target, {}, target->missing, pages_.granule());
  }
  if (!moves_pages() || lane.captured()) return gap_maker_.grow(lane, bytes, load(), pressure);
  return gap_maker_.make(lane, bytes, load(), repeats_.signature(), pressure);
}

// A remapped page keeps its old address too, so that takes many addresses.
bool Pool::moves_pages() const noexcept {
  const PageSource& source = pages_.source();
  return options.move_pages && layout == Layout::paged &&
         source.spare_addresses() >= limits::addresses_for(source.capacity());
}

void Pool::forget_old_lanes(const Lane& keep) {
  lanes_.retire_foreign_graphs();
  if (!limits::too_many_lanes(lanes_.all().size())) return;
  lending_.adopt_all(lanes_.unowned());
  lanes_.drop_unused(keep);
}

// With no wait, so only if the GPU has caught up.
void Pool::release_settled_pages(const Lane& lane, std::size_t bytes) {
  std::vector<IdlePage> settled;
  std::vector<Page> pages;
  const std::vector<IdlePage> idle = mapper_.idle_pages(lane);
  if (bytes_of(idle) < bytes) return;
  fences_.advance();
  for (const IdlePage& candidate : idle) {
    if (!bytes || candidate.gap->freed_at > fences_.settled()) continue;
    settled.push_back(candidate);
    pages.push_back(candidate.page);
    bytes = excess(bytes, candidate.page.bytes);
  }
  if (pages.empty()) return;
  stitches_.dissolve_those_with(pages);
  vacated_.unmap_up_to(fences_.settled());
  if (!vacated_.bytes()) mapper_.release(settled, 0);  // a page stays allocated while it is mapped
}

// Unmapping costs as much as half a remap, and an old address costs no memory.
void Pool::recycle_addresses() {
  if (pages_.second_mappings() <= limits::second_mappings_kept) return;
  fences_.advance();
  vacated_.unmap_up_to(fences_.settled());
}

bool Pool::add_idle_pages(std::size_t bytes) {
  if (layout != Layout::paged) return mapper_.add_segment(lanes_.unowned(), for_large, bytes);
  if (bytes > mapper_.headroom()) return false;
  std::optional<Target> target = mapper_.open_growth_point(bytes, 0, nullptr);
  if (!target) return false;
  // In one gap with the rest, and at the end of it that large blocks take last.
  target->in_granules = round_down(limits::initial_small_bytes(bytes), pages_.granule());
  return gap_maker_.fill(lanes_.unowned(), *target, {}, load());
}

std::size_t Pool::trim(std::size_t keep_bytes) {
  if (captures_.any()) return 0;
  const std::size_t released = release_idle_pages(keep_bytes);
  note_pages_taken();
  return released;
}

void Pool::trim_without_waiting(CUstream stream) {
  const auto state = [&] { return std::pair(fences_.settled(), counters_.held_bytes); };
  if (counters_.held_bytes - counters_.live_bytes < pages_.granule()) return;
  if (fences_.all_settled() && state() == last_quick_trim_) return;  // the gaps hold no whole page
  if (captures_.any() || streams_.is_capturing(stream)) return;
  stitches_.dissolve_all();
  if (!fences_.advance()) fences_.advance_for_device();  // or the pages would stay for good
  if (!fences_.all_settled()) return;
  release_idle_pages(0);
  last_quick_trim_ = state();
}

std::size_t Pool::release_idle_pages(std::size_t keep_bytes) {
  const std::size_t held = counters_.held_bytes;
  if (held - counters_.live_bytes < pages_.granule()) return 0;
  lanes_.retire_foreign_graphs();
  // Also when nothing is to be released: a capture that follows can use only settled gaps.
  stitches_.dissolve_all();
  counters_.host_waits += fences_.block_host();
  vacated_.unmap_up_to(fences_.settled());  // a page stays allocated while it is mapped anywhere
  Lane& unowned = lanes_.unowned();
  for (Lane& donor : lanes_.all())
    if (&donor != &unowned && !donor.graph) lending_.adopt(unowned, donor);
  mapper_.release(mapper_.idle_pages(unowned), keep_bytes);
  if (layout != Layout::paged || pages_.source().spare_addresses() != unlimited)
    mapper_.free_empty_ranges();
  return held - counters_.held_bytes;
}

void Pool::unmap_second_addresses() {
  stitches_.dissolve_all();
  vacated_.unmap_up_to(std::numeric_limits<Epoch>::max());
}

void Pool::release_everything() {
  unmap_second_addresses();
  pages_.release_everything();
}

void Pool::note_pages_taken() noexcept {
  held_after_trim_ = counters_.held_bytes;
  remaps_before_trim_ = counters_.page_moves;
  mapper_.forget_reachable_bytes();
}

void Pool::grant_access(int accessor) {
  stitches_.dissolve_all();  // or the addresses that pages return to would lack the right
  pages_.grant_access(accessor);
}

std::vector<Page> Pool::export_pages(Range range) {
  if (!pages_.source().exportable())
    throw std::runtime_error(
        "This system cannot share the pool's pages between processes. Send the tensor on the CPU, "
        "or use rmm_ext.reinitialize(pool=\"rmm\").");
  stitches_.dissolve_at(range.address);
  std::vector<Page> exported = pages_.mark_exported(range);
  stitches_.dissolve_those_with(exported);
  return exported;
}

policy::Load Pool::load() const noexcept {
  return {.live = counters_.live_bytes,
          .peak_live = counters_.peak_live_bytes,
          .held = counters_.held_bytes,
          .peak_held = counters_.peak_held_bytes,
          .held_after_trim = held_after_trim_,
          .small_pages = counters_.small_page_bytes,
          .remaps = counters_.page_moves - remaps_before_trim_,
          .repeats = repeats_.repeats(),
          .has_borrowed = repeats_.has_borrowed(),
          .holds_state = options.holds_state && !has_freed_,
          .rules_off = options.rules_off};
}

bool Pool::may_have_queued_work() const noexcept {
  return counters_.live_bytes || !fences_.all_settled();
}

std::vector<Block> Pool::blocks() const {
  std::vector<const Block*> idle = stitches_.idle_blocks();
  std::ranges::sort(idle);
  std::vector<Block> mapped;
  space_.for_each([&](const Block& block) {
    if (block.state == Block::State::live || block.state == Block::State::free)
      mapped.push_back(block);
    else if (block.zone == exclusive && std::ranges::binary_search(idle, &block))
      mapped.emplace_back(block).state = Block::State::free;
  });
  return mapped;
}

Pool::Unused Pool::unused() {
  Unused unused{};
  for (const Lane& lane : lanes_.all()) {
    if (lane.graph) unused.for_graphs += lane.free_bytes();
    if (!lane.graph) unused.in_idle_pages += bytes_of(mapper_.idle_pages(lane));
  }
  for (const Block* idle : stitches_.idle_blocks()) unused.in_idle_pages += idle->bytes;
  return unused;
}

void Pool::check_invariants() const {
  using enum Block::State;
  space_.check_invariants();
  lanes_.check_invariants(space_);
  pages_.check_invariants();
  stitches_.check_invariants();
  invariant(pages_.second_mappings() <= limits::most_second_mappings, "mappings are bounded");

  std::map<Block::State, std::size_t> bytes;
  space_.for_each([&](const Block& block) {
    bytes[block.state] += block.bytes;
    if (block.state != hole && block.state != vacated) return;
    const auto after = pages_.pages().lower_bound(block.end());
    invariant(after == pages_.pages().begin() || std::prev(after)->second.end() <= block.address,
              "no page lies under a hole");
  });
  invariant(bytes[live] == counters_.live_bytes, "live blocks add up to the live bytes");
  invariant(bytes[vacated] == vacated_.bytes(), "vacated addresses are accounted for");
}

}  // namespace rmm_ext
