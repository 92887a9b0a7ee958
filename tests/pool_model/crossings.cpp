// What an actor does with MemPools, replaced pools and run-time settings, among regions and pauses.
#include <rmm/mr/per_device_resource.hpp>

#include "actor.hpp"

namespace model {

void Actor::cross_features() {
  const std::size_t dice = below(40);
  if (dice < 20) {
    mem_pool_ =
        mem_pools_.empty() || one_in(3) ? rmm_ext_pool_id{} : mem_pools_[below(mem_pools_.size())];
  } else if (dice < 26) {
    add_mem_pool();
  } else if (dice < 30) {
    delete_mem_pool();
  } else if (dice < 39) {
    change_setting();
  } else if (world_.alone) {
    replace_pool();
  }
  Locked locked;
  ++tally->operations;
}

void Actor::add_mem_pool() {
  const rmm_ext_pool_id id{0, (Locked(), ++tally->mem_pools)};
  if (!attempt([&] { rmm_ext_retain_pool(device_, id, {}); })) return;
  mem_pools_.push_back(id);
  if (one_in(2)) attempt([&] { rmm_ext_set_pool_use_on_oom(device_, id, true); });
}

void Actor::delete_mem_pool() {
  if (mem_pools_.empty()) return;
  std::swap(mem_pools_[below(mem_pools_.size())], mem_pools_.back());
  require(attempt([&] { rmm_ext_release_pool(device_, mem_pools_.back()); }),
          "a MemPool was not released");
  mem_pools_.pop_back();
  mem_pool_ = {};
}

void Actor::change_setting() {
  const std::size_t dice = below(20);
  if (dice < 10) {
    const double threshold = one_in(3) ? 0.5 : 0;
    attempt([&, on = !one_in(3)] { rmm_ext_apply_settings(device_, threshold, on, false); });
  } else if (dice < 19) {
    const std::size_t limit = one_in(2) ? SIZE_MAX : gpu->capacity / 2 + below(gpu->capacity / 2);
    attempt([&] { rmm_ext_set_limit(device_, limit); });
  } else if (one_in(3)) {
    constexpr unsigned needs[] = {rmm_ext::one_allocation, rmm_ext::legacy_ipc_for_graphs,
                                  rmm_ext::one_allocation | rmm_ext::legacy_ipc};
    attempt([need = needs[below(3)]] { rmm_ext::Pools::add_needs_of_library(need); });
  }
  Locked locked;
  ++tally->changed_settings;
}

// Its blocks live on, paused or not. Those of other libraries keep their resource.
void Actor::replace_pool() {
  if (capturing_) return;
  rmm_ext::PoolOptions options = world_.resource->family().options;
  options.initial_bytes = 0;
  std::optional<rmm_ext::PoolResource> resource;
  if (!attempt([&] { resource.emplace(device_, options); })) return;
  rmm::mr::set_per_device_resource(rmm::cuda_device_id{device_}, *resource);
  world_.install(*resource);
  ++tally->replacements;
}

// `needs` are those of libraries from before the request.
void Actor::judge_layout(const void* ptr, std::size_t bytes, unsigned needs, bool in_private_pool) {
  const Memory& memory = gpu->memory;
  const auto address = CUdeviceptr(ptr);
  if (needs & rmm_ext::one_allocation) {
    require(memory.is_in_one_page(address, bytes),
            "a transport could get a block that spans pages");
    ++tally->blocks_for_transports;
  }
  const bool wants_ipc =
      needs & rmm_ext::legacy_ipc || (in_private_pool && needs & rmm_ext::legacy_ipc_for_graphs);
  if (wants_ipc && region_ == 0 && !gpu->overflow_bytes)
    require(memory.is_from_malloc(address), "legacy IPC could not share a block");
}

}  // namespace model
