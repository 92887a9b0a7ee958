// A stream-ordered pool: blocks in reserved addresses, with physical pages behind them.
// docs/architecture.md gives the invariants.
#pragma once

#include "base/errors.hpp"
#include "pool/placement/gap_maker.hpp"
#include "pool/placement/lending.hpp"
#include "pool/placement/repeats.hpp"

namespace rmm_ext {

// How blocks lie on pages.
enum class Layout : std::uint8_t {
  paged,      // a block may span many pages, which are mapped and moved under it as needed
  segments,   // a block lies within one page, as under PyTorch's default allocator
  dedicated,  // a block is one page, which serves no other
};

// The caller serialises all calls. One that throws leaves every live block as it was.
class Pool {
 public:
  struct Options {
    std::size_t initial_bytes = 0;
    bool cross_stream_reuse = true;
    bool move_pages = true;
    bool holds_state = false;   // it is meant for blocks that stay, such as weights
    policy::Rules rules_off{};  // for the benchmark's dry runs
  };
  // For those who take the pages from under the blocks, and put others there.
  struct Parts {
    AddressSpace& space;
    Lanes& lanes;
    PageTable& pages;
    Mapper& mapper;
  };

  Pool(PoolOwner& owner, Streams& streams, const Captures& captures,
       std::unique_ptr<PageSource> source, Layout layout);

  // For at least one byte; aligned to 512. Null if there is no room. `graph` is the one that the
  // stream is being captured into, if the caller knows it.
  Block* allocate(std::size_t bytes, CUstream stream, PoolId graph = {});
  // Never waits and maps nothing. The stream is used only if it is said to be alive.
  void deallocate(Block* block, CUstream stream, bool stream_is_alive) noexcept;

  // Lengthens a live block in place by at least `bytes`; given none, makes one that has room to be
  // lengthened. Returns it, or null if that cannot be done without a wait.
  Block* extend(Block* block, std::size_t bytes, CUstream stream, PoolId graph);
  // Makes two large live blocks of one, and returns the second. Only in the paged layout.
  Block* split(Block* block, std::size_t bytes);

  bool add_idle_pages(std::size_t bytes);  // ahead of any request; false if there is no room
  // Releases idle pages while more than `keep_bytes` are held, and returns how many bytes. Waits
  // for the device if it must. Does nothing while a graph is being captured.
  std::size_t trim(std::size_t keep_bytes = 0);
  void trim_without_waiting(CUstream stream);  // or does nothing. The stream is the caller's.

  void dissolve_stitches() { stitches_.dissolve_all(); }  // so that a free moves no page
  // No queued work may touch the pool's memory in these two.
  void unmap_second_addresses();  // of pages that were stitched or moved
  void release_everything();
  void note_pages_taken() noexcept;  // by someone who has its `parts`

  // The graph is dead: what was allocated during its capture may go to others. No capture is open.
  void release_graph(PoolId graph) noexcept { lanes_.retire(graph); }
  void grant_access(int accessor);
  // The pages under a live range, which from now on never move. Throws std::runtime_error if
  // this system cannot export pages.
  std::vector<Page> export_pages(Range range);

  Parts parts() noexcept { return {space_, lanes_, pages_, mapper_}; }
  const PoolCounters& counters() const noexcept { return counters_; }
  bool contains(const void* ptr) const noexcept { return pages_.contains(ptr); }
  const Page* page_at(std::uintptr_t address) const noexcept { return pages_.page_at(address); }
  bool serves_a_graph() const noexcept { return lanes_.any_graph(); }
  bool may_have_queued_work() const noexcept;
  std::vector<Block> blocks() const;  // live and free, in address order within each range
  void check_invariants() const;      // linear time; throws std::logic_error

  struct Unused {
    std::size_t for_graphs, in_idle_pages;
  };
  Unused unused();  // of the bytes that are held and not live, those that are not stranded

  const Layout layout;
  Options options;

 private:
  using Pressure = GapMaker::Pressure;

  Block* take(Block* gap, std::size_t bytes, Lane& lane, CUstream stream) noexcept;

  // The order in which a request tries things.
  Block* find_gap(Lane& lane, CUstream stream, std::size_t bytes);
  Block* find_gap_without_growing(Lane& lane, CUstream stream, std::size_t bytes, bool may_wait);
  Block* find_own(Lane& lane, std::size_t bytes);
  Block* borrow(Lane& lane, std::size_t bytes, bool may_settle);
  Block* find_small_page(Lane& lane, bool may_fence);
  Block* make_gap(Lane& lane, std::size_t bytes, Pressure pressure);

  policy::Load load() const noexcept;
  bool moves_pages() const noexcept;
  bool all_gaps_are_slivers(const Lane& lane) const;
  void release_settled_pages(const Lane& lane, std::size_t bytes);
  std::size_t release_idle_pages(std::size_t keep_bytes);
  void recycle_addresses();
  void forget_old_lanes(const Lane& keep);

  Streams& streams_;
  const Captures& captures_;
  PoolCounters counters_;
  Repeats repeats_;
  std::size_t held_after_trim_ = 0, remaps_before_trim_ = 0;
  bool has_freed_ = false;  // a large block
  Fences fences_{streams_};
  std::pair<Epoch, std::size_t> last_quick_trim_;  // what was then settled, and held
  AddressSpace space_;
  Lanes lanes_{streams_, captures_, fences_};
  PageTable pages_;
  Vacated vacated_{space_, pages_};
  Mapper mapper_{space_, pages_, vacated_, counters_};
  Lending lending_{lanes_, space_, fences_, options.cross_stream_reuse};
  Stitches stitches_{space_, pages_, mapper_, vacated_};
  GapMaker gap_maker_{pages_, mapper_, stitches_};
};

}  // namespace rmm_ext
