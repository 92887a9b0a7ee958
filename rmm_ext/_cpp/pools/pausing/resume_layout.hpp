// The pages to create under the blocks of a paused pool. Each page costs driver calls, at this
// resume and at the next pause, so they are large. But a page is idle only once all its blocks are
// freed, so pages end where blocks do, and only blocks of modest size share one.
#pragma once

#include <algorithm>
#include <vector>

#include "pool/pages/page_source.hpp"

namespace rmm_ext {

class ResumeLayout {
 public:
  ResumeLayout(std::size_t total_bytes, std::size_t granule, bool may_split_blocks)
      : granule_(granule),
        may_split_blocks_(may_split_blocks),
        shared_bytes_(std::clamp(total_bytes / 32, 20 * MiB, 64 * MiB)) {}

  // In address order. No page crosses the start of a reserved range.
  void add(const Block& block, bool may_join) {
    // PyTorch's allocator would have had this many segments, so that many pages are affordable.
    const std::size_t segment = size_of(block.bytes) == small ? 2 * MiB : 20 * MiB;
    segments_ += block.bytes >= 10 * MiB ? 1 : double(block.bytes) / double(segment);

    std::uintptr_t start = round_down(block.address, granule_);
    const std::uintptr_t end = round_up(block.end(), granule_);
    if (may_join && !pages_.empty() && start <= pages_.back().end() &&
        pages_.back().zone == block.zone) {
      Page& last = pages_.back();
      if (!may_split_blocks_ || (last.bytes < shared_bytes_ && !deserves_a_page(block.bytes))) {
        last.bytes = end - last.address;
        return;
      }
      // A granule that both need goes to the smaller, so that it does not pin the larger.
      if (block.bytes > last.bytes) start = last.end();
      last.bytes = start - last.address;
    }
    pages_.push_back(
        {{start, end - start}, 0, block.zone == for_small ? small : large, block.zone});
  }

  const std::vector<Page>& pages() const noexcept { return pages_; }

 private:
  bool deserves_a_page(std::size_t bytes) const noexcept {
    return bytes >= 256 * MiB || (bytes >= shared_bytes_ && double(pages_.size()) < segments_);
  }

  const std::size_t granule_;
  const bool may_split_blocks_;
  const std::size_t shared_bytes_;  // a page of this size takes no more blocks
  double segments_ = 0;
  std::vector<Page> pages_;
};

}  // namespace rmm_ext
