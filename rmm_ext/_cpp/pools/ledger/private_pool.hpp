#pragma once

#include <map>

#include "pools/ledger/entry.hpp"

namespace rmm_ext {

// A MemPool's own allocator. It is called with no lock held.
using SegmentSource = std::function<std::unique_ptr<ForeignBlock>(const Request&)>;

// The segments that CUDA graphs or a torch.cuda.MemPool keep for themselves. Their blocks are cut
// and merged as any pool's are, but never change stream: as in PyTorch, a segment serves one stream
// and one size of block.
class PrivatePool : public DestroyedUnlocked {
 public:
  struct Segment {
    Entry* entry;
    Zone zone;
    std::int64_t serial;
    Block *edge, *last_edge;  // around its blocks

    Size size() const noexcept { return zone == for_small ? small : large; }
    Block* first() const noexcept { return edge->after; }
  };

  PrivatePool(PoolId id, SegmentSource source) : id(id), source(std::move(source)) {}

  // `kind` is always that of the pool which a new segment for the request would come from.
  const Segment& add_segment(Entry* entry, PoolKind kind, Zone zone, std::int64_t serial,
                             bool extensible);
  // The segment that is to grow for the request, and what it lacks. None if it has no such segment.
  std::pair<Segment*, std::size_t> segment_to_extend(const Request& request, PoolKind kind);
  void note_extension(Segment& segment, std::size_t bytes) noexcept;
  // Where to split segments of our own pool so that their large gaps become segments, ascending.
  static std::vector<std::uintptr_t> places_to_split(const Segment& segment);
  // At one of those places. Fills in `rest`, and changes nothing if it throws.
  void split_segment(std::uintptr_t address, Entry& rest);
  // Removes each segment that has no block and that `returned` accepts.
  void remove_unused_segments(const auto& returned) noexcept {
    std::erase_if(segments_, [&](const auto& place_and_segment) {
      const Segment& segment = place_and_segment.second;
      Block* first = segment.first();
      if (first->state != Block::State::free || !AddressSpace::fills_its_range(*first))
        return false;
      if (!returned(segment)) return false;
      std::erase(extensible_, &segment);
      space_.remove_range(space_.take(first, first->bytes));
      return true;
    });
  }
  const std::map<const void*, Segment>& segments() const noexcept { return segments_; }
  bool was_in_a_graph(const Segment& segment) const noexcept {
    return captured || segment.serial <= seen_by_graphs;
  }
  bool has_blocks() const noexcept { return blocks_ != 0; }
  const Segment* segment_of(const void* ptr) const noexcept;

  // These return false, unless a gap fits or all of the range is free.
  bool take(Entry& entry, PoolKind kind);
  bool take_at(Entry& entry, void* ptr);
  void take_from(Entry& entry, Block* gap);
  void give(const Entry& entry) noexcept;

  const PoolId id;
  const SegmentSource source;  // may be empty
  int users = 0;
  int callers = 0;                  // threads that have released the lock to get it a segment
  bool captured = false;            // a graph may use any of its addresses, live or not
  std::int64_t seen_by_graphs = 0;  // segments up to this serial had tensors at another's capture
  bool use_on_oom = false, no_split = false;

 private:
  // The segments that can stand in for each other.
  struct Group : Lane {
    CUstream stream;
    PoolKind kind;
    Member* backing;  // valid while it has a segment

    bool serves(const Request& request, PoolKind wanted) const noexcept;
  };
  static const Group& group_of(const Block& block) noexcept {
    return static_cast<const Group&>(*block.lane);
  }
  void cut(Entry& entry, Block* gap, Range range);

  std::size_t blocks_ = 0;
  AddressSpace space_;
  std::list<Group> groups_;
  std::map<const void*, Segment> segments_;
  std::vector<Segment*> extensible_;  // the newest last
};

}  // namespace rmm_ext
