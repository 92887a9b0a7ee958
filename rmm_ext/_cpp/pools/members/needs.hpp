// Which kind of pool serves a request. This is the only place that decides it.
#pragma once

#include <atomic>

#include "device/request.hpp"
#include "pool/pool.hpp"

namespace rmm_ext {

// What libraries and settings ask of memory. rmm_ext/_base/pointer_needs.py says who asks what.
enum Need : unsigned {
  one_allocation = 1,         // no block spans two pages
  legacy_ipc = 2,             // from cudaMalloc
  legacy_ipc_for_torch = 4,   // PyTorch's expandable_segments:False
  legacy_ipc_for_graphs = 8,  // and for MemPools
  copies_without_peers = 16,  // PyTorch's copies cannot reach mapped pages on another GPU
};

// Those of the whole process, which only ever gain.
inline std::atomic<unsigned> needs_of_libraries{0};

struct PoolKind {
  const Region* region = nullptr;
  Layout layout = Layout::paged;
  bool from_malloc = false;  // such memory cannot be paused
  bool overflows = false;

  auto operator<=>(const PoolKind&) const = default;
};

inline PoolKind kind_for(const Request& request, unsigned needs) noexcept {
  const bool is_torch = request.client == Client::torch;
  const bool is_private = request.is_segment || request.destination;
  const bool in_legacy_region = request.region && request.region->legacy_ipc;
  const bool wants_malloc = needs & legacy_ipc || (is_torch && needs & legacy_ipc_for_torch);
  const bool wants_ipc = wants_malloc || (is_private && needs & legacy_ipc_for_graphs);

  PoolKind kind{request.region};
  // A region is there to be paused, and overflow needs pages. Both outrank a wish for legacy IPC.
  kind.from_malloc = in_legacy_region || (is_torch && needs & copies_without_peers) ||
                     (wants_ipc && !request.region && !request.overflows);
  kind.overflows = request.overflows && !kind.from_malloc;
  if (!kind.from_malloc && !wants_malloc && !(needs & one_allocation)) return kind;
  // NCCL registers a private pool's segment by itself, and callers of cudaIpcGetMemHandle on a
  // buffer of RMM's expect it to start its allocation.
  const bool is_alone = request.is_segment || (in_legacy_region && !is_torch);
  kind.layout = is_alone ? Layout::dedicated : Layout::segments;
  return kind;
}

}  // namespace rmm_ext
