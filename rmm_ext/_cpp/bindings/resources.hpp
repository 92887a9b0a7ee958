// What Cython cannot say by itself about our resources.
#pragma once

#include <Python.h>

#include <optional>
#include <rmm/error.hpp>
#include <rmm/mr/per_device_resource.hpp>

#include "resources/watched_resource.hpp"

namespace rmm_ext {

// RMM's Python classes keep their reference in a type that only its own .pxd defines.
template <class CythonRef, class Resource>
void point_at(std::optional<CythonRef>& ref, Resource& resource) {
  ref.emplace(resource.ref());
}

inline WatchedResource* new_watched_resource(int device, rmm::device_async_resource_ref target) {
  return new WatchedResource(device, target);
}

inline SplitResource* new_split_resource(int device, rmm::device_async_resource_ref for_torch,
                                         rmm::device_async_resource_ref for_others) {
  return new SplitResource(device, for_torch, for_others);
}

// Trims every pool of ours on the device, replaced ones too. Returns the bytes.
inline std::size_t trim_pools(int device) { return Pools::of(device).trim(); }

// For a pool that Python has let go of. One live tensor can keep it for long.
inline void trim_if_kept(PoolResource& resource) noexcept try {
  if (in_forked_child() || phase != Phase::running) return;
  Pools& pools = Pools::of(resource.device());
  Device::Guard guard(pools.device);
  const auto is_ours = [&](const auto& member) {
    return member->family.get() == &resource.family();
  };
  const auto is_kept = [&](const auto& member) {
    return is_ours(member) && member->is_needed_by_torch();
  };
  if (std::ranges::none_of(pools.members.all(), is_kept)) return;
  pools.recovery.collect(guard, false);
  for (const auto& member : pools.members.all())
    if (is_ours(member)) member->trim();
} catch (const std::exception& error) {
  warn(error, "A replaced pool keeps its idle memory.");
}

// Asking RMM for a device's resource would make one.
inline bool has_resource(int device) {
  std::lock_guard registry(rmm::mr::detail::ref_map_lock());
  return rmm::mr::detail::get_ref_map().contains(device);
}

struct BuildResult {
  std::optional<rmm::device_async_resource_ref> resource;
  std::string error;
  bool out_of_memory = false;

  void succeed(rmm::device_async_resource_ref built) { resource = built; }
};

// `owner` is never released: C++ copies of the resource may call `build` at any time.
inline DeferredResource* new_deferred_resource(int device, PyObject* owner,
                                               void (*build)(PyObject*, BuildResult&)) {
  Py_INCREF(owner);
  return new DeferredResource(device, [owner, build] {
    refuse_if_forked();
    BuildResult result;
    build(owner, result);
    if (result.resource) return AnyResource(*result.resource);
    if (result.out_of_memory) throw rmm::out_of_memory(result.error);
    throw std::runtime_error(result.error);
  });
}

}  // namespace rmm_ext
