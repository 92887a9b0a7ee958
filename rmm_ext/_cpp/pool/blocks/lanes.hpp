#pragma once

#include <list>

#include "base/pointer_map.hpp"
#include "pool/blocks/address_space.hpp"

namespace rmm_ext {

// Which lane serves a request, and which gets a block back.
class Lanes {
 public:
  Lanes(Streams& streams, const Captures& captures, Fences& fences);

  // Makes no driver call for the default stream or a permanent one, unless a capture is open.
  Lane& of(CUstream stream, PoolId graph) {
    if (is_default_stream(stream)) [[likely]]
      return default_;
    if (!captures_.any())
      if (Lane* lane = permanent_.find(stream)) return *lane;
    return identify(stream, graph);
  }

  // Where a block goes when it is freed on `stream`, which may be gone if it allocated the block.
  Lane& after_free(const Block& block, CUstream stream) noexcept {
    if (block.stream == stream && !block.lane->captured() && stream != CU_STREAM_PER_THREAD)
        [[likely]]
      return *block.lane;
    return after_unusual_free(block, stream);
  }

  // Sees to it that the next fence covers the stream of that free.
  void cover(const Lane& lane, CUstream stream, bool is_alive) noexcept;

  Lane& unowned() noexcept { return unowned_; }
  std::list<Lane>& all() noexcept { return all_; }
  bool any_graph() const noexcept;
  bool any_gap() const noexcept;

  // Lets others have the graph's blocks. A replay may still be running, so they count as freed now.
  // No capture may be open.
  void retire(PoolId graph) noexcept;
  void retire_foreign_graphs() noexcept;  // those that have died

  // Forgets the lanes, other than `keep`, that have no block and whose stream may die.
  void drop_unused(const Lane& keep) noexcept;

  void check_invariants(const AddressSpace& space) const;

 private:
  Lane& identify(CUstream stream, PoolId graph);
  Lane& of_capture(CUstream stream, PoolId graph);
  Lane& after_unusual_free(const Block& block, CUstream stream) noexcept;
  Lane& find_or_add(Lane::Role role, PoolId graph, StreamId id);
  bool end_graph(PoolId graph) noexcept;

  Streams& streams_;
  const Captures& captures_;
  Fences& fences_;
  std::list<Lane> all_{2};
  Lane &default_ = all_.front(), &unowned_ = all_.back();
  PointerMap<Lane> permanent_;
};

}  // namespace rmm_ext
