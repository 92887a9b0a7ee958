// The pages to create under the blocks of a paused pool. Each page costs driver calls, at this
// resume and at the next pause, so they are large. But a page is idle only once all its blocks are
// freed, so pages end where blocks do, and as under PyTorch only blocks below 10 MiB share one.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "pool/pages/page_source.hpp"
#include "pool/policy.hpp"

namespace rmm_ext {

class ResumeLayout {
 public:
  ResumeLayout(std::size_t capacity, std::size_t granule, bool may_split_blocks)
      : granule_(granule),
        may_split_blocks_(may_split_blocks),
        largest_(may_split_blocks ? policy::largest_page_of_state(capacity) : capacity) {}

  // In address order. No page crosses the start of a reserved range.
  void add(const Block& block, bool may_join) {
    std::uintptr_t start = round_down(block.address, granule_);
    const std::uintptr_t end = round_up(block.end(), granule_);
    const bool is_alone = block.bytes >= own_segment_bytes;
    const bool follows_one_alone = std::exchange(last_is_alone_, is_alone);
    if (may_join && !pages_.empty() && start <= pages_.back().end() &&
        pages_.back().zone == block.zone) {
      Page& last = pages_.back();
      if (!may_split_blocks_ ||
          (!is_alone && !follows_one_alone && last.bytes < policy::usual_page)) {
        last.bytes = end - last.address;
        return;
      }
      // A granule that both need goes to the smaller, so that it does not pin the larger.
      if (block.bytes > last.bytes) start = last.end();
      last.bytes = start - last.address;
    }
    for (std::size_t count = (end - start + largest_ - 1) / largest_; count; --count) {
      const std::size_t bytes = round_up((end - start) / count, granule_);
      pages_.push_back({{start, bytes}, 0, block.zone == for_small ? small : large, block.zone});
      start += bytes;
    }
  }

  const std::vector<Page>& pages() const noexcept { return pages_; }

 private:
  const std::size_t granule_;
  const bool may_split_blocks_;
  const std::size_t largest_;
  bool last_is_alone_ = false;
  std::vector<Page> pages_;
};

}  // namespace rmm_ext
