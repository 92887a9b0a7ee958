#pragma once

#include <span>
#include <vector>

#include "base/lifetime.hpp"
#include "pool/blocks/block.hpp"

namespace rmm_ext {

// One physical allocation, where blocks reach it now. Pages differ in size.
struct Page : Range {
  unsigned long long handle;  // zero until it has been created
  Size created_for;
  Zone zone = for_large;  // of the blocks on it
  bool exported = false;  // another process maps it, so it never moves
  bool on_host = false;   // in the host's memory; its source decides that when it creates it
};

// Where a pool's addresses and pages come from. A call that fails leaves everything as it was.
class PageSource {
 public:
  virtual ~PageSource() = default;

  virtual std::size_t granule() const noexcept = 0;  // all sizes are multiples of it
  virtual std::size_t capacity() const noexcept = 0;
  virtual std::size_t free_bytes() = 0;  // never less than can be had
  virtual bool exportable() const noexcept { return false; }

  virtual std::uintptr_t reserve(std::size_t bytes) = 0;  // zero if they are not to be had
  virtual void free_addresses(Range) noexcept {}
  // The most addresses to reserve before they are needed.
  virtual std::size_t spare_addresses() const noexcept { return unlimited; }

  virtual void divide(std::vector<Page>&) {}  // may split those of a row that have no handle
  // Maps pages that lie in a row, creating those that have no handle. False if memory is full.
  virtual bool map(std::span<Page> row) = 0;
  // Creates and maps a page at addresses of its own, and says which. False if memory is full.
  virtual bool create_segment(Page& page);
  // No queued work may still touch these addresses. Releasing unmaps too.
  virtual void unmap(Range) {}
  virtual void release(const Page& page) = 0;
  virtual void discard(const Page& page) noexcept { release(page); }  // one that is unmapped
  virtual void grant_access(Range, int /*accessor*/) {}
};

inline bool PageSource::create_segment(Page& page) {
  page.address = reserve(page.bytes);
  bool is_mapped = false;
  const ScopeExit undo{[&] {
    if (page.address && !is_mapped) free_addresses(page);
  }};
  return is_mapped = page.address && map({&page, 1});
}

// What a pool asks of, and tells, whoever owns it.
class PoolOwner {
 public:
  virtual std::size_t room() const noexcept = 0;  // how many more bytes the pool may hold now
  virtual std::size_t likely_peak_bytes() const noexcept = 0;  // for reserving addresses

  virtual void page_created(const Page&) noexcept {}
  virtual void page_released(const Page&) noexcept {}
  virtual bool follows_mappings() const noexcept { return false; }
  virtual void mapping_changed(Range, bool /*is_mapped*/) noexcept {}  // as blocks reach a page

 protected:
  ~PoolOwner() = default;
};

}  // namespace rmm_ext
