#include "bindings/api.h"

#include "pools/pools.hpp"
#include "pools/regions/region_scope.hpp"

namespace rmm_ext {
namespace {

PoolId to_core(rmm_ext_pool_id id) { return {id.first, id.second}; }

rmm_ext_stats by_size(const Stat& stat) {
  const auto convert = [](Stat::Reading reading) {
    return rmm_ext_stat{reading.current, reading.peak, reading.added, reading.removed};
  };
  return {convert(stat.read()), convert(stat.read(small)), convert(stat.read(large))};
}

struct SourceSegment : ForeignBlock {
  ~SourceSegment() override {
    try {
      ScopedContext current(device);
      if (ptr) deallocate(ptr);
    } catch (const std::exception& error) {
      warn(error, "A segment of a MemPool stays allocated.");
    }
  }

  int device;
  std::function<void(void*)> deallocate;
};

SegmentSource to_core(int device, rmm_ext_segment_source source) {
  if (!source.allocate) return nullptr;
  return [=](const Request& request) {
    auto segment = std::make_unique<SourceSegment>();
    segment->device = device;
    segment->deallocate = source.deallocate;
    DriverScope scope(device);
    segment->ptr = source.allocate(request.bytes, request.stream);
    return segment->ptr ? std::move(segment) : nullptr;
  };
}

// A device's ledger under its lock, for one expression or one scope.
struct LockedLedger {
  explicit LockedLedger(int device) : pools(Pools::of(device)), guard(pools.device) {}
  Ledger* operator->() const noexcept { return &pools.ledger; }

  Pools& pools;
  Device::Guard guard;
};

}  // namespace
}  // namespace rmm_ext

using namespace rmm_ext;

int rmm_ext_caught_status(void) {
  try {
    throw;
  } catch (const CudaError& error) {
    return error.status;
  } catch (const std::exception&) {
    return 0;
  }
}

void rmm_ext_declare_permanent_stream(int device, rmm_ext_stream stream) {
  Device::of(device).streams.declare_permanent(stream);
}

void rmm_ext_record_stream(void* ptr, rmm_ext_stream stream, int stream_device) {
  Ledger::record_stream(ptr, stream, stream_device);
}

void rmm_ext_record_device(void* ptr) { Ledger::record_device(ptr); }

rmm_ext_statistics rmm_ext_get_statistics(int device) {
  const LockedLedger ledger(device);
  const TorchStatistics& accounts = ledger->budget.torch;
  return {.allocations = by_size(accounts.allocations),
          .allocated_bytes = by_size(accounts.allocated_bytes),
          .active = by_size(accounts.active),
          .active_bytes = by_size(accounts.active_bytes),
          .requested_bytes = by_size(accounts.requested_bytes),
          .segments = by_size(ledger->budget.segments),
          .reserved_bytes = by_size(ledger->budget.reserved()),
          .retries = accounts.retries,
          .failures = accounts.failures};
}

std::map<rmm_ext_pool_id, rmm_ext_stats> rmm_ext_private_pool_statistics(int device) {
  const LockedLedger ledger(device);
  std::map<rmm_ext_pool_id, rmm_ext_stats> reserved;
  for (const auto& [id, stat] : ledger->budget.torch.held_by_private_pool)
    reserved[{id.first, id.second}] = by_size(stat);
  return reserved;
}

void rmm_ext_reset_peaks(int device) { LockedLedger(device)->budget.reset(&Stat::reset_peaks); }

void rmm_ext_reset_totals(int device) { LockedLedger(device)->budget.reset(&Stat::reset_totals); }

void rmm_ext_get_usage(int device, rmm_ext_usage* usage) {
  const LockedLedger ledger(device);
  const Budget& budget = ledger->budget;
  *usage = {budget.torch_bytes, budget.other_bytes, budget.held.current(),
            budget.cap(ledger->members.newest()).bytes};
}

void rmm_ext_empty_cache(void) {
  if (!driver_loaded() || in_forked_child()) return;
  for (int device = 0, count = device_count(); device < count; ++device) {
    LockedLedger ledger(device);
    ledger.pools.recovery.trim_to_initial_sizes(ledger.guard);
  }
}

void rmm_ext_on_shortage(void (*release_tensors)()) { Recovery::release_tensors = release_tensors; }

void rmm_ext_set_limit(int device, size_t bytes) { Pools::of(device).set_limit(bytes); }

void rmm_ext_apply_settings(int device, double collection_threshold, bool expandable_segments,
                            bool reuse_in_capture) {
  Pools::of(device).set_collection_threshold(collection_threshold);
  Pools::of(device).set_needs(legacy_ipc_for_torch, expandable_segments ? 0u : ~0u);
  LockedLedger(device)->reuses_in_capture = reuse_in_capture;
}

void rmm_ext_grant_peer_access(int accessor, int owner) {
  require_device(accessor);
  Pools::of(owner).grant_access(accessor);
}

void rmm_ext_expect_plain_copies(int owner) {
  bool all_capable = true;
  for (int peer = 0, count = device_count(); peer < count; ++peer) {
    Pools::of(owner).grant_access(peer);
    all_capable &= peer == owner || can_access_peer(peer, owner);
  }
  if (!all_capable) Pools::of(owner).set_needs(copies_without_peers, ~0u);
}

bool rmm_ext_is_paged(const void* ptr) { return Pools::device_of(ptr) >= 0; }

void rmm_ext_carry_regions(void* (*get)() noexcept, void (*set)(std::shared_ptr<void>)) {
  static const RegionScope::Carrier carrier{get, set};
  RegionScope::use_carrier(carrier);
}

void rmm_ext_outside_regions(const std::function<void()>& allocate) {
  const auto scope = RegionScope::current() ? RegionScope::enter(nullptr) : nullptr;
  const ScopeExit leave{[&] { scope ? scope->leave() : void(); }};
  allocate();
}

void rmm_ext_retain_pool(int device, rmm_ext_pool_id pool, rmm_ext_segment_source source) {
  auto offered = std::make_unique<PrivatePool>(to_core(pool), to_core(device, std::move(source)));
  LockedLedger(device)->private_pools.retain(offered);  // if unused, it is dropped unlocked
}

void rmm_ext_release_pool(int device, rmm_ext_pool_id pool) {
  if (in_forked_child()) return;
  LockedLedger ledger(device);
  if (!ledger->private_pools.release(to_core(pool))) return;
  try {
    ledger->collect(ledger.guard, false);
  } catch (const std::exception& error) {  // the caller is a destructor
    warn(error, "The graph's memory is not returned yet.");
  }
}

int rmm_ext_pool_users(int device, rmm_ext_pool_id pool) {
  return LockedLedger(device)->private_pools.named(to_core(pool)).users;
}

void rmm_ext_set_pool_use_on_oom(int device, rmm_ext_pool_id pool, bool use_on_oom) {
  if (in_forked_child()) return;
  const LockedLedger ledger(device);
  if (use_on_oom || ledger->private_pools.all().contains(to_core(pool)))
    ledger->private_pools.named(to_core(pool)).use_on_oom = use_on_oom;
}

void rmm_ext_set_pool_no_split(int device, rmm_ext_pool_id pool) {
  LockedLedger(device)->private_pools.named(to_core(pool)).no_split = true;
}

void rmm_ext_begin_route(int device, rmm_ext_pool_id pool, rmm_ext_stream_filter accepts,
                         bool captures) {
  auto route = std::make_unique<Route>(to_core(pool), std::move(accepts));
  std::unique_lock gate(Device::of(device).captures.gate, std::defer_lock);
  if (captures) gate.lock();
  LockedLedger(device)->private_pools.begin_route(route, captures);
}

void rmm_ext_end_route(int device, rmm_ext_pool_id pool) {
  const LockedLedger ledger(device);
  ledger->private_pools.end_route(to_core(pool));
  ledger->collect_captured(nullptr);  // now, as the next capture may begin at once
}

void rmm_ext_allocate_at(int device, void* ptr, size_t requested_bytes) {
  Ledger::of(device).allocate_at(ptr, requested_bytes);
}

void rmm_ext_collect(int device, bool wait) {
  LockedLedger ledger(device);
  ledger.pools.recovery.collect(ledger.guard, wait);
}
