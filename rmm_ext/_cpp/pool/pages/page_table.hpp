#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "pool/pages/page_source.hpp"

namespace rmm_ext {

struct PoolCounters {
  std::size_t live_bytes = 0, peak_live_bytes = 0, held_bytes = 0, peak_held_bytes = 0;
  std::size_t large_live_bytes = 0;  // which a leak of small blocks does not disturb
  std::size_t small_page_bytes = 0;  // held in pages that were created for small blocks
  std::size_t largest_page = 0;      // so far
  std::uint64_t driver_calls = 0;    // pages created, mapped, unmapped and released
  std::uint64_t page_moves = 0, stream_waits = 0, host_waits = 0;
};

// Which page lies behind each address. A call that fails leaves everything as it was.
class PageTable {
 public:
  PageTable(PoolOwner& owner, PoolCounters& counters, std::unique_ptr<PageSource> source)
      : owner_(owner), counters_(counters), source_(std::move(source)) {}

  PoolOwner& owner() const noexcept { return owner_; }
  PageSource& source() const noexcept { return *source_; }
  std::size_t granule() const noexcept { return granule_; }
  const std::map<std::uintptr_t, Page>& pages() const noexcept { return pages_; }
  const Page* page_at(std::uintptr_t address) const noexcept;
  bool contains(const void* ptr) const noexcept;
  bool starts_a_range(std::uintptr_t address) const noexcept { return ranges_.contains(address); }

  // `wanted` bytes of addresses, or as few as `needed`. Empty if even those are not to be had.
  Range reserve(std::size_t needed, std::size_t wanted);
  void free_addresses(Range range) noexcept;  // a whole range, with nothing mapped
  // A new page in a range of its own. Empty if the device is out of memory.
  Range add_segment(Page page);

  // Maps the pages in a row from `address`, and creates those that have no handle. The others also
  // stay mapped where they were. False if the device is out of memory.
  bool map(std::uintptr_t address, std::vector<Page> row);

  // The same for pages that exist, and that the table goes on listing where they are.
  bool map_again(std::uintptr_t address, std::vector<Page> row);

  // Lists a page under another address where it is mapped, in the zone for large blocks.
  void readdress(std::uintptr_t from, std::uintptr_t to) noexcept;
  void rezone(std::uintptr_t address, Zone zone) noexcept;

  // Changes whenever a page moves or changes zone; then copies of its record can be renewed.
  std::uint64_t layout() const noexcept { return layout_; }
  void update_addresses(std::span<Page> copies) const;

  // How many mappings there are beyond one for each page.
  std::size_t second_mappings() const noexcept { return second_mappings_; }

  // No queued work may still touch these addresses.
  void unmap_vacated(Range range);
  void release(Page page);
  void release_row(Range row);  // whole pages in one reserved range, with one unmap
  void release_rows();  // every page, with one unmap for each row of them; the addresses stay
  void release_everything();

  void grant_access(int accessor);
  std::vector<Page> mark_exported(Range range);  // and returns the pages under it

  void check_invariants() const;

 private:
  void note_created(const Page& page) noexcept;
  void forget(Page page) noexcept;

  PoolOwner& owner_;
  PoolCounters& counters_;
  const std::unique_ptr<PageSource> source_;
  const std::size_t granule_ = source_->granule();
  std::uint64_t layout_ = 0;
  std::size_t second_mappings_ = 0;
  std::map<std::uintptr_t, Range> ranges_;
  std::map<std::uintptr_t, Page> pages_;
};

}  // namespace rmm_ext
