#include "pools/pools.hpp"

namespace rmm_ext {

std::shared_ptr<Family> Pools::create(const PoolOptions& options) {
  Members::destroy_unused(device.index);
  Device::Guard guard(device);
  if (options.overflow_bytes) overflow.announce_again();
  return members.add_family(options);
}

void Pools::configure(Family& family, const PoolOptions& options) {
  const auto is_over = [&] { return family.held.bytes > options.maximum_bytes; };
  Device::Guard guard(device);
  if (is_over()) guard.unlocked([&] { trim(&family); });
  if (is_over())
    throw std::invalid_argument("maximum_pool_size is " + format_bytes(options.maximum_bytes) +
                                ", but the pool on GPU " + std::to_string(device.index) + " has " +
                                format_bytes(family.held.bytes) +
                                " in use. Raise it, or free memory first.");
  const PoolOptions before = family.options;
  members.set_options(family, options);
  try {
    if (options.initial_bytes != before.initial_bytes) members.add_initial_pages(family);
  } catch (...) {
    members.set_options(family, before);
    throw;
  }
  if (options.overflow_bytes) overflow.announce_again();
}

FamilyStats Pools::stats_of(const Family& family) const noexcept {
  FamilyStats sum{family.live.bytes, family.live.peak, family.held.bytes, family.held.peak};
  sum.failed_requests = family.failed_requests;
  for (const auto& member : members.all()) {
    if (member->family.get() != &family) continue;
    const PoolCounters& counters = member->pool.counters();
    sum.other_live_bytes += member->other_live_bytes();
    if (member->is_paused()) sum.paused_bytes += member->pausing.needed_bytes();
    for (const HostCopy* copy : {member->pausing.contents.get(), member->spare_copy.get()})
      if (copy) sum.host_copy_bytes += copy->pinned_bytes();
    sum.overflow_bytes += member->host_bytes();
    sum.driver_calls += counters.driver_calls;
    sum.page_moves += counters.page_moves;
    sum.stream_waits += counters.stream_waits;
    sum.host_waits += counters.host_waits;
  }
  return sum;
}

std::size_t Pools::trim(const Family* only) {
  Device::Guard guard(device);
  recovery.collect(guard, true);
  overflow.keep_initial_size_trimmed();
  std::size_t released = 0;
  for (const auto& member : members.all())
    if (!only || member->family.get() == only) released += member->trim();
  if (std::ranges::any_of(members.all(), [](auto& member) { return bool(member->spare_copy); })) {
    const auto no_new_capture =
        guard.unlocked([&] { return std::unique_lock(device.captures.gate); });
    auto copies = take_spare_copies(only);
    guard.unlocked([&] { copies.clear(); });
  }
  return released;
}

std::vector<std::unique_ptr<HostCopy>> Pools::take_spare_copies(const Family* only) {
  std::vector<std::unique_ptr<HostCopy>> copies;
  for (const auto& member : members.all())
    if (member->spare_copy && (!only || member->family.get() == only) && !device.captures.any())
      copies.push_back(std::move(member->spare_copy));
  return copies;
}

void Pools::set_needs(unsigned which, unsigned needs) {
  Device::Guard guard(device);
  const unsigned changed = (members.own_needs ^ needs) & which;
  members.own_needs ^= changed;
  if (changed) follow_needs();
}

std::size_t Pools::add_needs_of_library(unsigned needs) {
  const bool is_new = needs & ~needs_of_libraries.fetch_or(needs);
  std::size_t bytes = 0;
  for (int index = 0; index < max_devices && !in_forked_child(); ++index) {
    Pools* pools = if_made(index);
    if (!pools) continue;
    Device::Guard guard(pools->device);
    if (is_new) pools->follow_needs();
    bytes += pools->bytes_that_span_pages();
  }
  return bytes;
}

void Pools::follow_needs() {
  std::size_t released = 0;
  for (const auto& member : members.all())
    if (!members.is_in_use(*member)) released += member->trim();
  try {
    for (const auto& family : members.families()) {
      members.set_options(*family, family->options);
      if (released) members.add_initial_pages(*family);
    }
  } catch (const OutOfMemory&) {  // the pool grows as needed
  }
}

std::size_t Pools::bytes_that_span_pages() {
  std::size_t bytes = 0;
  for (const auto& member : members.all()) {
    if (member->kind.layout != Layout::paged || member->is_paused()) continue;
    for (const Block& block : member->blocks()) {
      const Page* first = member->pool.page_at(block.address);  // none under a stitch
      if (block.state == Block::State::live && (!first || first->end() < block.end()))
        bytes += block.bytes;
    }
  }
  return bytes;
}

void Pools::set_limit(std::size_t bytes) {
  Device::Guard guard(device);
  budget.limit = bytes;
  if (budget.held.current() > bytes) recovery.collect(guard, true);
  apply_settings();
}

void Pools::set_collection_threshold(double share_of_limit) {
  Device::Guard guard(device);
  if (std::exchange(collection_threshold_, share_of_limit) != share_of_limit) apply_settings();
}

void Pools::apply_settings() {
  collects_above_ = budget.limit;
  if (collection_threshold_ > 0)
    collects_above_ = collection_threshold_ * double(std::min(budget.limit, budget.capacity));
  last_held_ = most_collected_from_ = 0;
  recovery.trim_device_to(collects_above_);
}

// PyTorch collects only when its cache misses, so a step that needs the memory again does not pay
// each time. Likewise, pages that had to be taken back stay until the pool changes size.
[[gnu::noinline]] void Pools::collect_garbage_now() noexcept try {
  const std::size_t held = budget.held.current();
  const bool is_due =
      std::exchange(last_held_, held) != held || held > most_collected_from_ + held / 16;
  const std::size_t idle = excess(held, budget.torch_bytes + budget.other_bytes);
  if (!is_due || idle < held / 8 || held - collects_above_ < held / 32 || device.captures.any())
    return;
  most_collected_from_ = std::max(most_collected_from_, held);
  recovery.trim_device_to(collects_above_);
  last_held_ = budget.held.current();
} catch (const std::exception& error) {
  warn(error, "Idle memory is not given back yet.");
}

void Pools::join_peers_now() {
  if (joined_.exchange(true)) return;
  for (int index = 0; index < max_devices; ++index) {
    Pools* other = if_made(index);
    if (!other || other == this || !other->joined_) continue;
    try {
      grant_access(index);
      other->grant_access(device.index);
    } catch (const CudaError& error) {
      warn(error, "The two GPUs cannot read each other's pool directly.");
    } catch (const std::bad_alloc&) {
      joined_ = false;
      throw;
    }
  }
}

void Pools::grant_access(int accessor) {
  Device::Guard guard(device);
  if (device.accessors.test(accessor) || !can_access_peer(accessor, device.index)) return;
  for (const auto& member : members.all()) member->pool.grant_access(accessor);
  device.accessors.set(accessor);
}

int Pools::device_of(const void* ptr) {
  for (int index = 0; index < max_devices && !in_forked_child(); ++index) {
    Pools* pools = if_made(index);
    if (!pools) continue;
    Device::Guard guard(pools->device);
    if (const Member* member = pools->members.containing(ptr))
      return member->kind.from_malloc ? -1 : index;
  }
  return -1;
}

std::vector<Page> Pools::export_pages(const void* ptr, std::size_t bytes) {
  Device::Guard guard(device);
  Member* member = members.containing(ptr);
  if (!member || member->kind.from_malloc) return {};
  if (!member->is_running()) members.throw_paused(member->kind.region, "share memory");
  return member->pool.export_pages({reinterpret_cast<std::uintptr_t>(ptr), bytes});
}

}  // namespace rmm_ext
