#pragma once

#include "pool/placement/stitches.hpp"
#include "pool/policy.hpp"

namespace rmm_ext {

// Makes a gap for a large request that fits none: out of the lane's idle pages, which it stitches
// or moves, and new ones. Each method returns null if the pool cannot grow by what is lacking.
class GapMaker {
 public:
  enum class Pressure {
    none,         // the policy chooses
    cannot_grow,  // any idle page will do
    last_resort,  // and no stitch, whose tail would go to waste
  };

  GapMaker(PageTable& pages, Mapper& mapper, Stitches& stitches)
      : pages_(pages), mapper_(mapper), stitches_(stitches) {}

  Block* make(Lane& lane, std::size_t bytes, const policy::Load& load, std::uint64_t signature,
              Pressure pressure);
  Block* grow(Lane& lane, std::size_t bytes, const policy::Load& load, Pressure pressure);
  // As many of the idle pages as the target is missing, and new ones for the rest.
  Block* fill(Lane& lane, const Target& target, std::span<const IdlePage> idle,
              const policy::Load& load);

  // Drops the last of the pages, as far as remapping them would pass the limit on mappings.
  void keep_within_mappings(std::vector<IdlePage>& idle) const;

 private:
  Block* stitch(Lane& lane, std::size_t bytes, Target target, std::vector<IdlePage> idle,
                std::uint64_t signature, const policy::Load& load);
  Block* move(Lane& lane, std::size_t bytes, std::vector<IdlePage> idle, const policy::Load& load);
  std::size_t page_bytes(const policy::Load& load, std::size_t growth);

  PageTable& pages_;
  Mapper& mapper_;
  Stitches& stitches_;
  std::size_t last_grown_for_ = 0;
  unsigned separate_in_a_row_ = 0;
};

}  // namespace rmm_ext
