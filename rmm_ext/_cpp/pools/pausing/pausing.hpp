#pragma once

#include "pool/pool.hpp"
#include "pools/pausing/host_copy.hpp"

namespace rmm_ext {

// Takes the pages from under a pool's blocks, and later puts new ones there. In between, blocks can
// be freed, but the pool must not be asked for anything else. pools/pause.cpp takes several pools
// through these steps together.
class Pausing {
 public:
  explicit Pausing(Pool& pool) : pool_(pool) {}

  // The granules that hold live bytes, or that a graph may use, in address order.
  std::vector<Range> needed_ranges() const;
  std::size_t needed_bytes() const noexcept;
  bool needs_pages() const noexcept;

  // For these two, no page may have a second address, and no queued work may touch any.
  // After a failure they can be run again.
  void release_pages_outside(const std::vector<Range>& kept);  // those that are idle
  void release_pages() { pages_.release_rows(); }

  // Maps new pages and queues the copies into them. False if memory is full. Until
  // `finish_resume`, `release_pages` undoes this.
  bool start_resume(bool may_split_blocks);
  void find_bare_gaps();  // no block may be freed between this and the next
  void finish_resume() noexcept;

  std::unique_ptr<HostCopy> contents;  // null if they were not kept

 private:
  void for_each_needed(auto visit) const;

  Pool& pool_;
  AddressSpace& space_ = pool_.parts().space;
  Lanes& lanes_ = pool_.parts().lanes;
  PageTable& pages_ = pool_.parts().pages;
  Mapper& mapper_ = pool_.parts().mapper;
  std::vector<std::pair<Block*, Range>> bare_gaps_;  // and the part of each that got no page
};

}  // namespace rmm_ext
