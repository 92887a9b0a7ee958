#include "resources/resources.hpp"

#include <rmm/error.hpp>

#include "pools/regions/region_scope.hpp"
#include "profile/explanation.hpp"
#include "resources/library_watch.hpp"

namespace rmm_ext {

static_assert(cuda::mr::resource_with<PoolResource, cuda::mr::device_accessible>);
static_assert(cuda::mr::resource_with<DeferredResource, cuda::mr::device_accessible>);

thread_local const Request* outer_request = nullptr;

PoolResource::State::State(int index, const PoolOptions& options)
    : pools(Pools::of(index)), family(pools.create(options)) {}

PoolResource::State::~State() {
  if (in_forked_child() || phase == Phase::process_ending) return;
  Device::Guard guard(pools.device);
  live.for_each([&](const Block& block) { pools.ledger.profile.remove_at(block.pointer()); });
  pools.members.replace(*family);
}

PoolResource::PoolResource(int device, const PoolOptions& options)
    : state_(std::make_shared<State>(device, options)) {}

void* PoolResource::allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment) {
  if (!std::has_single_bit(alignment) || alignment > block_alignment)
    throw rmm::bad_alloc("rmm_ext aligns to a power of two up to 512 bytes, not to " +
                         std::to_string(alignment) + ". Use RMM's aligned_resource_adaptor.");
  if (bytes == 0) return nullptr;
  refuse_if_forked();
  if (outer_request) {
    Request request = *outer_request;
    request.bytes = bytes;
    request.stream = stream.get();
    return place(request);
  }
  const Request request{bytes, stream.get(), Client::other, {}, RegionScope::current()};
  return library_watch::checked(
      bytes, [&] { return place(request); },
      [&](void* ptr) { deallocate_checked(ptr, request.stream); });
}

// PyTorch's requests are recovered and reported further up, where they came from.
void* PoolResource::place(Request request) {
  Pools& pools = state_->pools;
  Device& device = pools.device;
  const bool is_torch = request.client == Client::torch;
  pools.join_peers();
  Device::Guard guard(device);
  if (!is_torch) pools.budget.reserved();  // which is about to fall
  state_->live.reserve();
  Block* block = nullptr;
  const ScopeExit cancel{[&] {
    if (!block) state_->live.cancel_reservation();
  }};
  // Without overflow, an adaptor above us calls the failure callbacks once we have thrown.
  Shortage shortage{.request = request,
                    .family = &family(),
                    .spills = family().maximum_host_bytes != 0,
                    .is_passing_through = is_torch};
  const auto attempt = [&] {
    request.destination = {};  // its capture may have ended since the last try
    if (device.captures.any() && !is_default_stream(request.stream)) {
      const ScopedContext context(device.index);  // or torch's filter could open one on GPU 0
      request.destination = device.captures.graph_of(request.stream);
    }
    Member& member = pools.members.pool_for(family(), request);
    shortage.failed = &member;
    block = member.allocate(request);
  };
  try {
    try {
      attempt();
    } catch (const OutOfMemory&) {
      pools.recovery.serve(guard, shortage, attempt);
    }
  } catch (const OutOfMemory& error) {  // as RMM's type, which cuDF's spilling waits for
    if (is_torch) throw rmm::out_of_memory(error.what());
    throw rmm::out_of_memory(report_failure(error.what(), device, request, &family()));
  }
  void* const ptr = block->pointer();
  state_->live.insert(ptr, block);
  if (is_torch) return ptr;
  request.bytes = block->bytes;
  const Sample sample = pools.ledger.profile.add_at(ptr, request);
  pools.budget.post(sample.on({Event::Kind::allocated, ptr, request}));
  pools.collect_garbage(request.stream);
  return ptr;
}

void PoolResource::deallocate(cuda::stream_ref stream, void* ptr, std::size_t,
                              std::size_t) noexcept {
  try {
    deallocate_checked(ptr, stream.get());
  } catch (const std::exception& error) {
    warn(error, "This free is ignored.");
  }
}

void PoolResource::deallocate_checked(void* ptr, CUstream stream) {
  if (!ptr || in_forked_child()) return;
  Pools& pools = state_->pools;
  Device::Guard guard(pools.device);
  Block* block = state_->live.take(ptr);
  if (!block) throw_not_live(ptr, "block of this pool on GPU " + std::to_string(device()));
  Member& member =
      pools.members.all().size() == 1 ? *family().usual : *pools.members.containing(ptr);
  if (Member::client_of(*block) == Client::other) {
    pools.ledger.profile.remove_at(ptr);
    pools.budget.post(
        {Event::Kind::freed, ptr, {block->bytes, stream, Client::other, {}, member.kind.region}});
  }
  member.deallocate(block, stream);
}

FamilyStats PoolResource::stats() {
  Device::Guard guard(Device::of(device()));
  state_->pools.recovery.collect(guard, false);
  return state_->pools.stats_of(family());
}

FamilyStats PoolResource::glance() {
  Device::Guard guard(Device::of(device()));
  return state_->pools.stats_of(family());
}

FamilyStats PoolResource::reset_peaks() {
  Device::Guard guard(Device::of(device()));
  state_->pools.recovery.collect(guard, false);
  const FamilyStats before = state_->pools.stats_of(family());
  for (Level* level : {&family().live, &family().held}) level->peak = level->bytes;
  return before;
}

rmm::device_async_resource_ref PoolResource::ref() noexcept { return *this; }

DeferredResource::DeferredResource(int device, Build build)
    : state_(new State{device, std::move(build)}) {}

void* DeferredResource::allocate(cuda::stream_ref stream, std::size_t bytes,
                                 std::size_t alignment) {
  if (bytes == 0) return nullptr;
  return target().allocate(stream, bytes, alignment);
}

void DeferredResource::deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                                  std::size_t alignment) noexcept {
  AnyResource* built = target_if_built();
  if (built && ptr) built->deallocate(stream, ptr, bytes, alignment);
}

AnyResource& DeferredResource::target() const {
  AnyResource* first = target_if_built();
  if (first) return *first;
  auto built = std::make_unique<AnyResource>(state_->build());
  return state_->target.compare_exchange_strong(first, built.get()) ? *built.release() : *first;
}

rmm::device_async_resource_ref DeferredResource::ref() noexcept { return *this; }

SplitResource::SplitResource(int device, rmm::device_async_resource_ref for_torch,
                             rmm::device_async_resource_ref for_others)
    : state_(new State{device, AnyResource(for_torch), AnyResource(for_others)}) {}

void* SplitResource::allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment) {
  if (!outer_request) return state_->for_others.allocate(stream, bytes, alignment);
  void* const ptr = state_->for_torch.allocate(stream, bytes, alignment);
  try {
    const std::lock_guard guard(state_->mutex);
    state_->blocks_of_torch.insert(ptr);
  } catch (...) {
    state_->for_torch.deallocate(stream, ptr, bytes, alignment);
    throw;
  }
  return ptr;
}

void SplitResource::deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                               std::size_t alignment) noexcept {
  if (in_forked_child()) return;
  std::unique_lock guard(state_->mutex);
  const bool is_torch = state_->blocks_of_torch.erase(ptr);
  guard.unlock();
  (is_torch ? state_->for_torch : state_->for_others).deallocate(stream, ptr, bytes, alignment);
}

rmm::device_async_resource_ref SplitResource::ref() noexcept { return *this; }

}  // namespace rmm_ext
