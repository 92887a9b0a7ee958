#include "resources/torch_resource.hpp"

#include <rmm/mr/per_device_resource.hpp>

#include "pools/regions/region_scope.hpp"
#include "profile/explanation.hpp"
#include "resources/library_watch.hpp"

namespace rmm_ext {
namespace {

const PoolResource* as_pool(const AnyResource& resource) {
  if (auto* pool = cuda::mr::resource_cast<PoolResource>(&resource)) [[likely]]
    return pool;
  if (auto* split = cuda::mr::resource_cast<SplitResource>(&resource))
    return as_pool(split->for_torch());
  auto* deferred = cuda::mr::resource_cast<DeferredResource>(&resource);
  const AnyResource* target = deferred ? deferred->target_if_built() : nullptr;
  return target ? cuda::mr::resource_cast<PoolResource>(target) : nullptr;
}

[[noreturn, gnu::cold]] void throw_wrong_device(int device, const PoolResource& pool) {
  throw std::invalid_argument(
      "rmm_ext: the resource of GPU " + std::to_string(device) + " is a pool on GPU " +
      std::to_string(pool.device()) +
      ". Build each pool with its own device current, as rmm_ext.reinitialize does.");
}

}  // namespace

// Defined out of line, so that the Cython hooks share this library's table of devices.
TorchResource& TorchResource::of(int device) { return PerDevice::of(device); }

// The caller holds the registry's lock: a swap overwrites the slot, though it never moves it.
inline const AnyResource& TorchResource::installed() {
  if (!slot_) [[unlikely]] {
    auto& registry = rmm::mr::detail::get_ref_map();
    slot_ = &registry.try_emplace(device_.index, rmm::mr::detail::initial_resource()).first->second;
  }
  return *slot_;
}

inline Family* TorchResource::installed_family() {
  std::lock_guard registry(rmm::mr::detail::ref_map_lock());
  const PoolResource* resource = as_pool(installed());
  if (!resource) return nullptr;
  if (resource->device() != device_.index) throw_wrong_device(device_.index, *resource);
  return &resource->family();
}

void* TorchResource::allocate(std::size_t bytes, CUstream stream) {
  if (bytes == 0) return nullptr;
  return library_watch::checked(
      bytes, [&] { return allocate_unchecked(bytes, stream); },
      [&](void* ptr) { Ledger::deallocate(ptr, device_.index); });
}

void* TorchResource::allocate_unchecked(std::size_t bytes, CUstream stream) {
  pools_.join_peers();
  const Region* const region = RegionScope::current();
  Device::Guard guard(device_);
  if (!ledger_.pending.empty() || ledger_.private_pools.any_dead()) [[unlikely]]
    ledger_.collect(guard, false);
  if (!ledger_.captured.empty()) [[unlikely]]
    ledger_.collect_captured(stream);
  void* const ptr = ledger_.open_entry(bytes, stream, [&](Entry& entry) {
    entry.request.region = region;
    try {
      place(guard, entry);
    } catch (const std::bad_alloc&) {
      place_after_failure(guard, entry);
    }
  });
  pools_.collect_garbage(stream);
  return ptr;
}

inline void TorchResource::place(Device::Guard& guard, Entry& entry) {
  if (ledger_.private_pools.routing()) [[unlikely]]
    if ((entry.request.destination = ledger_.private_pools.destination_of(entry.request.stream)))
      return take_from_private_pool(guard, entry);
  take(guard, entry);
}

[[gnu::noinline]] void TorchResource::place_after_failure(Device::Guard& guard, Entry& entry) {
  Request failed = entry.request;
  failed.bytes = std::max(failed.bytes, std::exchange(failed_bytes_, 0));
  Family* family = installed_family();  // null if RMM's adaptors hide it
  if (!family) family = pools_.members.newest();
  const auto kept = family ? family->shared_from_this() : nullptr;
  Shortage shortage{failed, family, std::exchange(failed_member_, nullptr), &entry};
  ++pools_.budget.torch.retries;
  try {
    pools_.recovery.serve(guard, shortage, [&] {
      entry.request.destination = {};  // its route may have ended meanwhile
      entry.request.overflows = failed.overflows;
      place(guard, entry);
    });
  } catch (const std::bad_alloc& error) {
    ++pools_.budget.torch.failures;
    throw OutOfMemory(report_failure(error.what(), device_, failed, family));
  }
}

inline void TorchResource::take(Device::Guard& guard, Entry& entry) {
  Family* family;
  while (!(family = installed_family())) [[unlikely]]
    if (take_from_foreign(guard, entry)) return;
  Member& member = pools_.members.pool_for(*family, entry.request);
  try {
    ledger_.sources.accept(entry, member, member.allocate(entry.request));
  } catch (const OutOfMemory&) {
    failed_member_ = &member;
    throw;
  }
}

// False if the resource has changed meanwhile.
[[gnu::noinline]] bool TorchResource::take_from_foreign(Device::Guard& guard, Entry& entry) {
  const Request& request = entry.request;
  const Budget& budget = pools_.budget;
  if (request.bytes > largest_request ||
      (request.bytes > budget.room_for_torch() && !request.overflows))
    throw budget.refusal(request.bytes, nullptr);
  entry.uses.reserve(1);
  std::weak_ptr<ForeignResource> last_used = last_foreign_;
  // No reference to a resource leaves this call but in the block: the last may not drop locked.
  auto block = guard.unlocked([&]() -> std::unique_ptr<ForeignBlock> {
    const AnyResource copied = [&] {
      std::lock_guard registry(rmm::mr::detail::ref_map_lock());
      return installed();
    }();
    AnyResource current = copied;
    if (auto* deferred = cuda::mr::resource_cast<DeferredResource>(&current))
      current = AnyResource(deferred->target());
    if (as_pool(current)) return nullptr;  // only now built, or swapped in
    std::shared_ptr<ForeignResource> used = last_used.lock();
    if (!used || !used->is(current))
      last_used = used = ForeignResource::keep(device_.index, current, [&] {
        std::lock_guard registry(rmm::mr::detail::ref_map_lock());
        return installed() == copied;
      });
    if (!used) return nullptr;
    return used->allocate(request);
  });
  if (!block) return false;
  last_foreign_ = last_used;
  // It goes back on a stream other than the one that used it.
  if (block->stream != request.stream) entry.uses.push_back({device_.index, true, nullptr});
  ledger_.sources.accept(entry, std::move(block));
  return true;
}

[[gnu::noinline]] void TorchResource::take_from_private_pool(Device::Guard& guard, Entry& entry) {
  PrivatePools& all = ledger_.private_pools;
  PrivatePool& pool = all.named(entry.request.destination);
  ++pool.callers;
  const ScopeExit leave{[&] {
    --pool.callers;
    all.note_if_dead(pool);
  }};
  const Request& request = entry.request;
  pool.captured |= device_.captures.any();
  const auto take_gap = [&] { return pool.take(entry, all.kind_of_segment(request)); };
  if (take_gap()) return;

  const bool is_own_large = !pool.source && !pool.no_split && size_of(request.bytes) == large;
  // A graph's addresses must stay, so its segment grows in place, and its gaps merge.
  const bool extends = is_own_large && device_.captures.any();
  if (extends && extend_segment(pool, request) && take_gap()) return;
  if (is_own_large && !pool.captured) {
    all.return_outgrown_segments(pool, request.stream);
    guard.unlocked([] {});  // those who registered one hear of it before it is used again
  }
  const auto& added = all.add_segment(pool, request, [&](Entry& segment) {
    try {
      if (extends && take_extensible(segment)) return true;
      if (pool.source) {
        take_from_source(guard, segment, pool);
      } else {
        take(guard, segment);
      }
      return false;
    } catch (const std::bad_alloc&) {
      failed_bytes_ = segment.request.bytes;
      throw;
    }
  });
  pool.take_from(entry, added.first());
}

void TorchResource::take_from_source(Device::Guard& guard, Entry& segment,
                                     const PrivatePool& pool) {
  const Request& request = segment.request;
  const Budget& budget = pools_.budget;
  if (request.bytes > std::min(budget.room(nullptr), largest_request))
    pools_.recovery.trim_device_to(excess(budget.limit, request.bytes));
  if (request.bytes > std::min(budget.room(nullptr), largest_request))
    throw budget.refusal(request.bytes, nullptr);
  auto block = guard.unlocked([&] { return pool.source(request); });
  if (!block)
    throw OutOfMemory("The allocator of " + name_of(pool.id) + " could not provide " +
                      format_bytes(request.bytes) + ".");
  ledger_.sources.accept(segment, std::move(block));
}

bool TorchResource::take_extensible(Entry& segment) {
  Family* family = installed_family();
  if (!family || segment.request.overflows) return false;  // or it would go on growing on the host
  Member& member = pools_.members.pool_for(*family, segment.request);
  Block* block = member.extend(nullptr, segment.request);
  if (block) ledger_.sources.accept(segment, member, block);
  return block != nullptr;
}

bool TorchResource::extend_segment(PrivatePool& pool, const Request& request) {
  const auto [segment, lacking] =
      pool.segment_to_extend(request, ledger_.private_pools.kind_of_segment(request));
  if (!segment) return false;
  Entry& entry = *segment->entry;
  Request more = entry.request;
  more.bytes = limits::segment_bytes(std::max(lacking, 2 * MiB));
  const std::size_t before = entry.request.bytes;
  if (entry.backing->family->replaced || !entry.backing->extend(entry.block, more)) return false;
  pools_.budget.torch_bytes -= before;
  ledger_.sources.accept(entry, *entry.backing, entry.block);
  ledger_.private_pools.note_extension(pool, *segment, entry.request.bytes - before);
  return true;
}

}  // namespace rmm_ext
