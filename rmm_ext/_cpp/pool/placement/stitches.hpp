// A step that repeats must stop calling the driver, but moving pages for good changes the layout,
// and the next step may have to move them again. So a request only borrows them: they are mapped a
// second time, in a row, and go home when it is freed. The layout then repeats, the same pages are
// idle at the same point of each step, and the row, a stitch, serves again as it is.
#pragma once

#include <unordered_map>

#include "pool/limits.hpp"
#include "pool/placement/mapper.hpp"

namespace rmm_ext {

// The page table keeps a lent page under its home address.
class Stitches {
 public:
  Stitches(AddressSpace& space, PageTable& pages, Mapper& mapper, Vacated& vacated)
      : space_(space), pages_(pages), mapper_(mapper), vacated_(vacated) {}

  // Each returns a gap of exactly `bytes`, which the caller must take, or null. A stitch that has
  // served the same `signature` before is tried first.
  Block* reuse_kept(Lane& lane, std::size_t bytes) noexcept;
  Block* reuse(Lane& lane, std::size_t bytes, std::uint64_t signature);
  Block* make(Lane& lane, std::size_t bytes, std::uint64_t signature,
              std::span<const IdlePage> idle);

  // The pages go to `heir`. Those of a long stitch stay kept in it until `return_kept_pages`.
  void take_back(Block* block, Lane& heir, Epoch freed_at) noexcept;
  void return_kept_pages() noexcept;

  // Leaves each page where it is now, and vacates its other address. No driver call.
  void dissolve_all();
  void dissolve_oldest();  // while they have too many mappings
  void dissolve_at(std::uintptr_t address);
  void dissolve_those_with(std::span<const Page> pages);

  // The parts of stitches that have pages to themselves, and that no live block covers.
  std::vector<const Block*> idle_blocks() const;
  void check_invariants() const;

 private:
  // Pages that are neighbours at home.
  struct Run : Range {
    Block* block;  // the gap in which it was found; while it is lent, its home
  };

  struct Stitch {
    Block* block;             // live, or else stitched
    Block* tail;              // what the last page has over; may be null
    std::vector<Page> pages;  // in the row's order, at their homes
    std::vector<Run> runs;    // in address order
    std::uint64_t layout;     // the page table's, for which those two are right
    std::uint64_t used_at;
    bool lent;
  };

  void follow_moves(Stitch& stitch) const;
  bool find_homes(Stitch& stitch, const Lane& lane) const;
  Block* lend(Stitch& stitch, Lane& lane) noexcept;
  void send_home(Stitch& stitch, Lane& heir) noexcept;
  void announce(const Stitch& stitch) const noexcept;
  void dissolve_if(const auto& chosen);
  void dissolve(Stitch& stitch);

  AddressSpace& space_;
  PageTable& pages_;
  Mapper& mapper_;
  Vacated& vacated_;
  std::map<std::uintptr_t, Stitch> all_;
  std::unordered_map<std::uint64_t, std::uintptr_t> by_signature_;  // a hint, which may be stale
  std::vector<Stitch*> kept_;                                       // has room for all
  std::size_t mappings_ = 0;
  std::uint64_t uses_ = 0;
};

}  // namespace rmm_ext
