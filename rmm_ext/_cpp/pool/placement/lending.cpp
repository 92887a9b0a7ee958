#include "pool/placement/lending.hpp"

namespace rmm_ext {

bool Lending::lends_to(const Lane& donor, const Lane& lane) const noexcept {
  if (&donor == &lane || donor.graph) return false;
  return between_streams_ || donor.role != Lane::Role::stream;
}

Block* Lending::find(Lane& lane, Zone zone, std::size_t bytes, const policy::Load& load) {
  Block* best = nullptr;
  for (Lane& donor : lanes_.all()) {
    if (!lends_to(donor, lane)) continue;
    if (donor.role == Lane::Role::stream && !policy::lends(load, donor.free_bytes())) continue;
    Block* gap =
        donor.free[zone].find_if(bytes, [&](const Block& free) { return is_in_reach(free, lane); });
    if (gap && (!best || gap->bytes < best->bytes)) best = gap;
  }
  if (!best || lane.captured()) return best;
  Lane& donor = *best->lane;
  if (!policy::gives_up_all(load, ++donor.loans.count, donor.loans.bytes += bytes,
                            donor.free_bytes()))
    return best;
  adopt(lane, donor);
  return lane.free[zone].find_any(bytes);
}

bool Lending::could_gain_from_a_fence(const Lane& lane) const {
  const auto is_out_of_reach = [&](const Block& gap) { return !is_in_reach(gap, lane); };
  return std::ranges::any_of(lanes_.all(), [&](const Lane& donor) {
    return lends_to(donor, lane) && std::ranges::any_of(donor.free, [&](const FreeIndex& index) {
             return index.find_if(0, is_out_of_reach) != nullptr;
           });
  });
}

std::vector<Block*> Lending::gaps_in_reach(const Lane& lane) const {
  std::vector<Block*> gaps;
  for (const Lane& donor : lanes_.all())
    if (lends_to(donor, lane))
      donor.free[for_large].for_each(0, [&](Block* gap) {
        if (is_in_reach(*gap, lane)) gaps.push_back(gap);
      });
  std::ranges::sort(gaps, std::greater{},
                    [](const Block* gap) { return std::pair(gap->bytes, gap->address); });
  return gaps;
}

void Lending::adopt(Lane& lane, Lane& donor) {
  std::vector<Block*> gaps;
  for (const FreeIndex& index : donor.free)
    index.for_each(0, [&](Block* gap) {
      if (is_in_reach(*gap, lane)) gaps.push_back(gap);
    });
  for (Block* gap : gaps) space_.transfer(gap, lane);
  donor.loans = {};
}

void Lending::adopt_all(Lane& lane) {
  for (Lane& donor : lanes_.all())
    if (lends_to(donor, lane)) adopt(lane, donor);
}

void Lending::adopt_up_to(Lane& lane, std::size_t idle_bytes) {
  const auto is_own = [&](const Block* block) { return block->is_gap_of(lane, for_large); };
  for (Block* gap : gaps_in_reach(lane))
    if (lane.free_bytes() < idle_bytes || is_own(gap->before) || is_own(gap->after))
      space_.transfer(gap, lane);
}

bool Lending::order_after_frees(Lane& lane, CUstream stream) {
  if (!could_gain_from_a_fence(lane)) return false;
  const Epoch waited = fences_.block_stream(stream);
  lane.waited = std::max(lane.waited, waited);
  return waited != 0;
}

}  // namespace rmm_ext
