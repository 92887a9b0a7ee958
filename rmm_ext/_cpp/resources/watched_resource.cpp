#include "resources/watched_resource.hpp"

#include <rmm/error.hpp>

#include "profile/explanation.hpp"

namespace rmm_ext {

static_assert(cuda::mr::resource_with<WatchedResource, cuda::mr::device_accessible>);

WatchedResource::WatchedResource(int device, rmm::device_async_resource_ref target)
    : state_(new State{Ledger::of(device), AnyResource(target), {}}) {}

WatchedResource::State::~State() {
  if (live.empty() || in_forked_child()) return;
  Device::Guard guard(ledger.device);
  for (const auto& [ptr, bytes] : live) {
    ledger.profile.remove_at(ptr);
    ledger.budget.watched_bytes -= bytes;
  }
}

void* WatchedResource::allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment) {
  auto& [ledger, target, live] = *state_;
  if (outer_request || bytes == 0 || in_forked_child())
    return target.allocate(stream, bytes, alignment);
  void* ptr = nullptr;
  try {
    ptr = target.allocate(stream, bytes, alignment);
    const Request request{round_up(bytes, rmm::CUDA_ALLOCATION_ALIGNMENT), stream.get(),
                          Client::other};
    Device::Guard guard(ledger.device);
    live.emplace(ptr, request.bytes);
    ledger.budget.watched_bytes += request.bytes;
    ledger.profile.add_at(ptr, request);
    return ptr;
  } catch (const rmm::out_of_memory& error) {
    // RMM's type puts these words before any message again.
    const std::string_view said = error.what(), prefix = "std::bad_alloc: out_of_memory: ";
    const char* reason = error.what() + (said.starts_with(prefix) ? prefix.size() : 0);
    Device::Guard guard(ledger.device);
    throw rmm::out_of_memory(explain_failure(reason, ledger.device, bytes));
  } catch (...) {
    if (ptr) target.deallocate(stream, ptr, bytes, alignment);
    throw;
  }
}

void WatchedResource::deallocate(cuda::stream_ref stream, void* ptr, std::size_t bytes,
                                 std::size_t alignment) noexcept {
  auto& [ledger, target, live] = *state_;
  if (!in_forked_child()) {
    Device::Guard guard(ledger.device);  // first, as another thread may get the address at once
    if (const auto block = live.extract(ptr)) {
      ledger.budget.watched_bytes -= block.mapped();
      ledger.profile.remove_at(ptr);
    }
  }
  target.deallocate(stream, ptr, bytes, alignment);
}

rmm::device_async_resource_ref WatchedResource::ref() noexcept { return *this; }

}  // namespace rmm_ext
