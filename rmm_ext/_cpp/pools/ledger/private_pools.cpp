#include "pools/ledger/private_pools.hpp"

namespace rmm_ext {

std::string name_of(PoolId id) {
  return "memory pool (" + std::to_string(id.first) + ", " + std::to_string(id.second) + ")";
}

PrivatePool& PrivatePools::named(PoolId id) {
  const auto found = all_.find(id);
  if (found == all_.end())
    throw std::invalid_argument("rmm_ext: GPU " + std::to_string(device_.index) + " has no " +
                                name_of(id) + ". Keep a graph or a MemPool that uses it alive.");
  return *found->second;
}

void PrivatePools::retain(std::unique_ptr<PrivatePool>& offered) {
  const PoolId id = offered->id;
  budget_.torch.held_by_private_pool.try_emplace(id);
  ++all_.try_emplace(id, std::move(offered)).first->second->users;
}

bool PrivatePools::release(PoolId id) {
  PrivatePool& pool = named(id);
  if (pool.users == 0)
    throw std::invalid_argument("rmm_ext: " + name_of(id) + " has no user left to release it.");
  if (--pool.users) return false;
  while (close_newest_route(id)) continue;  // a capture that failed leaves its route open
  return any_dead_ = true;
}

void PrivatePools::begin_route(std::unique_ptr<Route>& route, bool captures) {
  auto pool = std::make_unique<PrivatePool>(route->destination, nullptr);
  routes_.reserve(routes_.size() + 1);
  if (captures) device_.captures.open(*route);
  try {
    retain(pool);
  } catch (...) {
    device_.captures.close(*route);
    throw;
  }
  // The graph may also use the tensors that other pools have now, and outlive them.
  for (const auto& [id, other] : all_) {
    if (captures && id == route->destination) other->captured = true;
    if (captures && id != route->destination && other->has_blocks())
      other->seen_by_graphs = segments_made_;
  }
  routes_.push_back(std::move(route));
}

void PrivatePools::end_route(PoolId id) {
  if (!close_newest_route(named(id).id))
    throw std::invalid_argument("rmm_ext: no allocations are being sent to " + name_of(id) + ".");
}

bool PrivatePools::close_newest_route(PoolId id) noexcept {
  const auto newest = std::find_if(routes_.rbegin(), routes_.rend(),
                                   [&](const auto& route) { return route->destination == id; });
  if (newest == routes_.rend()) return false;
  device_.captures.close(**newest);
  device_.destroy_unlocked(std::move(*newest));
  routes_.erase(std::next(newest).base());
  return true;
}

PoolKind PrivatePools::kind_of_segment(Request request) const noexcept {
  request.is_segment = true;
  return kind_for(request, members_.needs());
}

void PrivatePools::note_extension(PrivatePool& pool, PrivatePool::Segment& segment,
                                  std::size_t bytes) noexcept {
  pool.note_extension(segment, bytes);
  budget_.torch.held_by_private_pool.at(pool.id).add(large, bytes);
}

void PrivatePools::return_outgrown_segments(PrivatePool& pool, CUstream stream) noexcept {
  pool.remove_unused_segments([&](const PrivatePool::Segment& segment) {
    const Entry& entry = *segment.entry;
    const bool is_outgrown = segment.zone == for_large && entry.source == Entry::Source::pool &&
                             entry.request.stream == stream && !serves_other_graphs(pool, segment);
    if (is_outgrown) remove_segment(pool, segment);
    return is_outgrown;
  });
}

bool PrivatePools::return_spare_segments() noexcept {
  bool any = false;
  for (const auto& [_, pool] : all_) {
    if (pool->source || pool->captured || pool->use_on_oom || device_.captures.any()) continue;
    split_around_gaps(*pool);
    pool->remove_unused_segments([&, &pool = pool](const PrivatePool::Segment& segment) {
      if (serves_other_graphs(*pool, segment)) return false;
      remove_segment(*pool, segment);
      any = true;
      return true;
    });
  }
  return any;
}

bool PrivatePools::serves_other_graphs(const PrivatePool& pool,
                                       const PrivatePool::Segment& segment) const noexcept {
  return segment.serial <= pool.seen_by_graphs && std::ranges::any_of(all_, [](const auto& other) {
           return other.second->captured && other.second->users;
         });
}

void PrivatePools::split_dead() noexcept {
  for (const auto& [_, pool] : all_)
    if (!pool->users && !pool->callers && !device_.captures.any())
      any_dead_ |= split_around_gaps(*pool);
}

// A split ends the segment's registration with NCCL, which no graph or queued work may still need.
bool PrivatePools::split_around_gaps(PrivatePool& pool) noexcept try {
  std::vector<std::uintptr_t> places;
  for (const auto& [_, segment] : pool.segments())
    if (!serves_other_graphs(pool, segment))
      std::ranges::copy(PrivatePool::places_to_split(segment), std::back_inserter(places));
  if (places.empty()) return false;
  device_.streams.synchronize();
  for (const std::uintptr_t place : places) {
    const Entry& first = *pool.segment_of(reinterpret_cast<void*>(place))->entry;
    const Event whole = first.event(Event::Kind::segment_returned);
    const Entry* second =
        new_entry(entries_, first.request, [&](Entry& rest) { pool.split_segment(place, rest); });
    budget_.post(whole);
    for (const Entry* part : {&first, second})
      budget_.post(part->event(Event::Kind::segment_taken));
  }
  return true;
} catch (const std::exception& error) {
  warn(error, "The gaps of a memory pool are not given back yet.");
  return true;
}

bool PrivatePools::take_as_last_resort(Entry& entry) {
  return !routing() && std::ranges::any_of(all_, [&](const auto& id_and_pool) {
    PrivatePool& pool = *id_and_pool.second;
    return pool.use_on_oom && pool.users && pool.take(entry, kind_of_segment(entry.request));
  });
}

void PrivatePools::give(const Entry& entry) noexcept {
  entry.private_pool->give(entry);
  note_if_dead(*entry.private_pool);
}

const PrivatePool::Segment& PrivatePools::add_segment(PrivatePool& pool, Request request,
                                                      const std::function<bool(Entry&)>& fill) {
  const Zone zone = zone_of(request.bytes);
  const PoolKind kind = kind_of_segment(request);
  request.bytes = limits::segment_bytes(request.bytes);
  request.is_segment = true;
  bool extensible = false;
  Entry* entry = new_entry(entries_, request, [&](Entry& segment) {
    segment.requested_bytes = 0;
    segment.uses.reserve(1);  // for its return, which must not fail
    extensible = fill(segment);
  });
  try {
    const auto& segment = pool.add_segment(entry, kind, zone, ++segments_made_, extensible);
    budget_.torch.held_by_private_pool.at(pool.id).add(segment.size(), entry->request.bytes);
    budget_.post(entry->event(Event::Kind::segment_taken));
    return segment;
  } catch (...) {
    return_segment(pool, entry, pool.captured);
    throw;
  }
}

void PrivatePools::remove_segment(const PrivatePool& pool,
                                  const PrivatePool::Segment& segment) noexcept {
  budget_.post(segment.entry->event(Event::Kind::segment_returned));
  budget_.torch.held_by_private_pool.at(pool.id).remove(segment.size(),
                                                        segment.entry->request.bytes);
  return_segment(pool, segment.entry, pool.was_in_a_graph(segment));
}

void PrivatePools::return_segment(const PrivatePool& pool, Entry* segment,
                                  bool was_in_a_graph) noexcept {
  // An allocator's free waits by itself, as cudaFree does. Without a graph, a segment was used only
  // as any block of its stream is.
  if (pool.source || (!was_in_a_graph && segment->source == Entry::Source::pool)) {
    sources_.give_back(*segment);
    return entries_.give(segment);
  }
  // A replay may still be running on any stream, and the segment's own may be gone.
  segment->uses.assign({Use{device_.index, true, nullptr}});
  segment->request.stream = nullptr;
  if (segment->foreign) segment->foreign->stream = nullptr;
  pending_.add(segment);
}

void PrivatePools::dismantle_dead() noexcept {
  any_dead_ = false;
  for (auto at = all_.begin(); at != all_.end();) {
    PrivatePool& pool = *at->second;
    const bool dead = !pool.users && !pool.callers;
    if (dead) {
      for (const auto& member : members_.all()) {
        member->pool.release_graph(pool.id);
        if (member->family->replaced) members_.destroy_unused_later();
      }
      pool.remove_unused_segments([&](const PrivatePool::Segment& segment) {
        remove_segment(pool, segment);
        return true;
      });
    }
    if (dead && pool.segments().empty()) {
      device_.destroy_unlocked(std::move(at->second));
      at = all_.erase(at);
    } else {
      ++at;
    }
  }
}

}  // namespace rmm_ext
