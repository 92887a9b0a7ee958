#pragma once

#include <optional>

#include "pool/blocks/lanes.hpp"
#include "pool/policy.hpp"

namespace rmm_ext {

// Passes gaps from lane to lane, once the work that was queued at their free is out of the way.
class Lending {
 public:
  Lending(Lanes& lanes, AddressSpace& space, Fences& fences, const bool& between_streams)
      : lanes_(lanes), space_(space), fences_(fences), between_streams_(between_streams) {}

  // The best gap of another lane that this one may use at once.
  Block* find(Lane& lane, Zone zone, std::size_t bytes, const policy::Load& load);
  bool could_gain_from_a_fence(const Lane& lane) const;
  // Other lanes' gaps for large blocks that this one may use at once, the largest first.
  std::vector<Block*> gaps_in_reach(const Lane& lane) const;

  // These take gaps over, so that neighbours merge.
  void adopt(Lane& lane, Lane& donor);
  void adopt_all(Lane& lane);
  void adopt_up_to(Lane& lane, std::size_t idle_bytes);  // and its neighbours

  // Makes the stream wait, on the GPU, for the work that was queued at every free so far.
  // False if there was no need.
  bool order_after_frees(Lane& lane, CUstream stream);

 private:
  bool lends_to(const Lane& donor, const Lane& lane) const noexcept;
  bool is_in_reach(const Block& gap, const Lane& lane) const noexcept {
    return gap.freed_at <= std::max(fences_.settled(), lane.waited);
  }

  Lanes& lanes_;
  AddressSpace& space_;
  Fences& fences_;
  const bool& between_streams_;
};

}  // namespace rmm_ext
