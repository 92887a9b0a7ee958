#pragma once

#include <optional>

#include "pool/pages/vacated.hpp"

namespace rmm_ext {

// Where a request is to lie: `missing` bytes at one end of a hole, and the free blocks beside.
struct Target {
  Block* hole;
  std::size_t missing;
  bool at_start;
  std::size_t offset = 0;                  // from that start
  std::uintptr_t* growth_point = nullptr;  // to move on, once it is filled
  std::size_t in_granules = 0;  // the last of the new bytes, in pages of the smallest size
};

struct IdlePage {
  Page page;
  Block* gap;  // in which it lies
};

std::size_t bytes_of(std::span<const IdlePage> idle) noexcept;
std::size_t largest_of(std::span<const IdlePage> idle) noexcept;

// Turns holes into gaps and gaps into holes, keeping the blocks and the page table in step.
class Mapper {
 public:
  Mapper(AddressSpace& space, PageTable& pages, Vacated& vacated, const PoolCounters& counters)
      : space_(space), pages_(pages), vacated_(vacated), counters_(counters) {}

  // The most that the pool may hold, and the most that it could, counting what others have taken.
  std::size_t cap() const noexcept;
  std::size_t ask_reachable_bytes();
  void forget_reachable_bytes() noexcept { reachable_bytes_ = 0; }
  std::size_t ceiling(std::size_t growth);  // the lower; asks again only if growth would pass it
  std::size_t headroom() const noexcept { return excess(cap(), counters_.held_bytes); }

  // The pages that lie wholly in a gap. Within it they come last first, so that cutting them out
  // in order leaves the gap's record on what remains.
  void add_idle_pages(Block* gap, std::vector<IdlePage>& idle) const;
  std::vector<IdlePage> idle_pages(const Lane& lane) const;
  // Those that may move, from the gaps of which the least would be stranded first.
  std::vector<IdlePage> movable_pages(const Lane& lane) const;
  // Gives small blocks an idle page of the smallest size, where it lies. Null if there is none.
  Block* rezone_a_page(Lane& lane);

  // The target that lacks the fewest bytes and has room for `overshoot` more.
  std::optional<Target> choose_target(Lane& lane, std::size_t bytes, std::size_t overshoot = 0);
  std::optional<Target> choose_separate_target(Lane& lane, std::size_t bytes);
  // A target that borders on nothing, with as much room behind it as there is.
  std::optional<Target> open_growth_point(std::size_t bytes, std::size_t overshoot,
                                          std::uintptr_t* growth_point);
  bool reserve_addresses(std::size_t bytes);

  // Maps the idle pages and `fresh_bytes` of new ones, of about `page_bytes` each, at the target.
  // Null if the pool may not grow by that much, or the device is full.
  Block* fill(Lane& lane, Zone zone, const Target& target, std::span<const IdlePage> idle,
              std::size_t fresh_bytes, std::size_t page_bytes);
  // A gap that is one new page, in a range of its own. Null for the same reasons.
  Block* add_segment(Lane& lane, Zone zone, std::size_t bytes);
  void free_empty_ranges() noexcept;
  // Gives back pages that no queued work touches and nothing else maps, down to `keep_bytes` held.
  void release(std::span<const IdlePage> idle, std::size_t keep_bytes);

 private:
  // Streams that come and go grow side by side, so that what they leave merges.
  GrowthPoints& growth_points_of(Lane& lane) noexcept {
    return lane.permanent ? lane.growth_points : shared_;
  }

  AddressSpace& space_;
  PageTable& pages_;
  Vacated& vacated_;
  const PoolCounters& counters_;
  GrowthPoints shared_;
  std::size_t reachable_bytes_ = 0;  // held and free on the device, when last asked
};

}  // namespace rmm_ext
