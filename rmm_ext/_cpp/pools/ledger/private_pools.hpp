#pragma once

#include "pools/ledger/pending_frees.hpp"
#include "pools/ledger/private_pool.hpp"
#include "pools/ledger/sources.hpp"

namespace rmm_ext {

std::string name_of(PoolId id);

// A device's private pools: their users, the routes that lead to them, and returning their
// segments. The caller holds the device's lock.
class PrivatePools {
 public:
  PrivatePools(Members& members, Sources& sources, PendingFrees& pending, Slab<Entry>& entries)
      : members_(members), sources_(sources), pending_(pending), entries_(entries) {}

  const std::map<PoolId, std::unique_ptr<PrivatePool>>& all() const noexcept { return all_; }
  PrivatePool& named(PoolId id);  // throws std::invalid_argument

  // Adds a user. If the pool does not exist, `offered` becomes it.
  void retain(std::unique_ptr<PrivatePool>& offered);
  bool release(PoolId id);  // returns whether that was the last user

  // Retains the pool. A graph's route is also a capture; that of `use_mem_pool` is not.
  void begin_route(std::unique_ptr<Route>& route, bool captures);
  void end_route(PoolId id);
  bool routing() const noexcept { return !routes_.empty(); }
  PoolId destination_of(CUstream stream) const { return rmm_ext::destination_of(stream, routes_); }

  // Of the pool that a new segment for the request would come from.
  PoolKind kind_of_segment(Request request) const noexcept;
  // `fill` finds the memory for a new segment's entry, and says whether it can be extended.
  const PrivatePool::Segment& add_segment(PrivatePool& pool, Request request,
                                          const std::function<bool(Entry&)>& fill);
  void note_extension(PrivatePool& pool, PrivatePool::Segment& segment, std::size_t bytes) noexcept;
  // Gives a MemPool's empty segments on that stream back to our pool, which merges and remaps them.
  void return_outgrown_segments(PrivatePool& pool, CUstream stream) noexcept;
  void note_if_dead(const PrivatePool& pool) noexcept { any_dead_ |= pool.users == 0; }

  bool take_as_last_resort(Entry& entry);
  void give(const Entry& entry) noexcept;

  bool any_dead() const noexcept { return any_dead_; }
  void dismantle_dead() noexcept;
  // So that a tensor that outlives its pool pins little. This and the next may wait for the GPU.
  void split_dead() noexcept;
  // What has no block, of MemPools that neither lend nor have an allocator of their own.
  bool return_spare_segments() noexcept;

 private:
  bool close_newest_route(PoolId id) noexcept;
  void remove_segment(const PrivatePool& pool, const PrivatePool::Segment& segment) noexcept;
  void return_segment(const PrivatePool& pool, Entry* segment, bool was_in_a_graph) noexcept;
  bool serves_other_graphs(const PrivatePool& pool,
                           const PrivatePool::Segment& segment) const noexcept;
  bool split_around_gaps(PrivatePool& pool) noexcept;

  Members& members_;
  Device& device_ = members_.device;
  Budget& budget_ = members_.budget;
  Sources& sources_;
  PendingFrees& pending_;
  Slab<Entry>& entries_;
  std::map<PoolId, std::unique_ptr<PrivatePool>> all_;
  std::vector<std::unique_ptr<Route>> routes_;
  std::int64_t segments_made_ = 0;
  bool any_dead_ = false;
};

}  // namespace rmm_ext
