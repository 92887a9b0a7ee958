#pragma once

#include <thread>

#include "pool/blocks/free_index.hpp"
#include "streams/captures.hpp"

namespace rmm_ext {

// Where a lane last grew, and where it did for lone blocks. Each has room of its own behind it.
struct GrowthPoints {
  std::uintptr_t main = 0, separate = 0;
};

// The blocks of one stream, which it may use again without waiting.
struct Lane {
  enum class Role : std::uint8_t {
    stream,
    unowned,      // no stream's, so its blocks go to whoever has passed their fence
    capture,      // its work runs when a graph is replayed, on any stream
    graph_frees,  // a graph's blocks that another stream freed
    retired,      // one of those two, after its graph's death
  };

  std::size_t live_bytes = 0;
  struct {
    std::size_t bytes;
    unsigned count;
  } loans{};  // what other lanes have taken since this one last allocated
  GrowthPoints growth_points;
  Role role = Role::stream;
  bool permanent = false;
  bool always_covered = false;         // by every fence, as a permanent or a blocking stream is
  CUstream blocking_handle = nullptr;  // of a blocking stream that is not permanent
  std::optional<std::weak_ptr<void>> foreign_graph;     // expires with a graph of another library
  PoolId graph;                                         // while set, its blocks go to no other lane
  StreamId id = 0;                                      // of its stream
  Epoch waited = 0;                                     // it runs after the fence of this epoch
  std::thread::id thread = std::this_thread::get_id();  // whose per-thread stream it may be
  FreeIndex free[zones];

  bool captured() const noexcept { return role >= Role::capture; }
  std::size_t free_bytes() const noexcept {
    return free[for_small].bytes() + free[for_large].bytes() + free[exclusive].bytes();
  }
};

}  // namespace rmm_ext
