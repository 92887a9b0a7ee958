// A step that repeats has settled into the gaps that its pool had before a pause. Growing afresh
// would give it others, and it would have to settle again. So those gaps get pages once more; but
// only when the step is well under way, since a resume may serve just to read the weights, while
// another process has the rest of the GPU.
#pragma once

#include "pool/pool.hpp"

namespace rmm_ext {

class Regrowth {
 public:
  explicit Regrowth(Pool& pool) : pool_(pool) {}

  void remember();  // the gaps of the lanes that last
  void forget() noexcept { gaps_.clear(); }
  void before_request(std::size_t bytes) {
    if (!gaps_.empty() && pool_.counters().live_bytes + bytes >= due_at_live_bytes_) [[unlikely]]
      regrow();
  }

 private:
  struct Gap : Range {
    Lane* lane;
    Zone zone;
  };

  void regrow();  // once, and only if there is room for all
  Block* first_hole_in(Range range) const noexcept;
  std::vector<Gap> parts_without_pages(const std::vector<Gap>& gaps) const;

  Pool& pool_;
  AddressSpace& space_ = pool_.parts().space;
  Lanes& lanes_ = pool_.parts().lanes;
  const PageTable& pages_ = pool_.parts().pages;
  Mapper& mapper_ = pool_.parts().mapper;
  std::vector<Gap> gaps_;
  std::size_t bytes_ = 0, due_at_live_bytes_ = 0;
};

}  // namespace rmm_ext
