#pragma once

#include "base/units.hpp"
#include "pool/blocks/fences.hpp"

namespace rmm_ext {

struct Lane;

// Which requests a run of addresses is meant for. Gaps in different zones do not merge.
enum Zone : std::uint8_t {
  for_small,  // in pages of their own: a small block that lives long would pin a large page
  for_large,
  exclusive,  // one request's alone: a stitch, or a dedicated segment
  zones,
};

constexpr Zone zone_of(std::size_t bytes) {
  return size_of(bytes) == small ? for_small : for_large;
}

// A run of addresses. Blocks tile each reserved range, between two edges.
struct Block : Range {
  enum class State : std::uint8_t {
    live,
    free,
    hole,      // nothing is mapped
    vacated,   // its page has moved on, but stays mapped here for work that is still queued
    stitched,  // a stitch's own addresses, or the home of pages that it has borrowed
    edge,
  };

  Block *before, *after;             // by address
  Block *previous_free, *next_free;  // in its lane's index, or among the vacated
  Lane* lane;                        // if live or free
  union {
    Epoch freed_at;   // if free or vacated
    CUstream stream;  // if live
  };
  State state;
  Zone zone;
  std::uint16_t bin;           // if free
  std::uint32_t tag : 8;       // if live: the caller's to use
  std::uint32_t segment : 24;  // counts up with each segment that is added; zero outside any

  bool is_gap_of(const Lane& owner, Zone wanted) const noexcept {
    return state == State::free && lane == &owner && zone == wanted;
  }
};

}  // namespace rmm_ext
