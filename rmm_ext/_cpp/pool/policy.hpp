// When the pool grows, when it remaps idle pages, and how large its pages are. These functions take
// numbers and return a decision; they have no state.
//
// The driver charges about 100 µs to create or to remap a page, whatever its size. So large pages
// save time. But only a page with no live block on it can be remapped or released, so small pages
// save memory. Each rule below trades one for the other.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <string_view>

#include "base/units.hpp"

namespace rmm_ext::policy {

// `python -m benchmarks.rules` switches each off, and shows which program then gets worse.
enum Rule {
  large_pages,
  fine_pages,
  regrowth,
  least_growth,
  earned_slack,
  room_to_roll,
  least_remap,
  settle,
  exchange_pages,
  separate_lone_blocks,
  hand_over,
};
inline constexpr auto rule_names = std::to_array<std::string_view>(
    {"large_pages", "fine_pages", "regrowth", "least_growth", "earned_slack", "room_to_roll",
     "least_remap", "settle", "exchange_pages", "separate_lone_blocks", "hand_over"});
using Rules = std::bitset<rule_names.size()>;

// What a decision can depend on.
struct Load {
  std::size_t live = 0, peak_live = 0, held = 0, peak_held = 0;
  std::size_t held_after_trim = 0;  // zero before the first
  std::size_t small_pages = 0;      // the part of `held` that was created for small blocks
  std::size_t remaps = 0;           // pages that were moved or stitched since the last trim
  bool repeats = false;       // the program has made this request, or most recent ones, before
  bool has_borrowed = false;  // for this request, in an earlier step that also remapped
  bool holds_state = false;   // it is meant for blocks that stay, and has yet to free one
  Rules rules_off{};

  constexpr bool follows(Rule rule) const { return !rules_off[rule]; }
};

// ---- The size of a page ----

// PyTorch's expandable segments use this size, so a block that lives long pins no more here.
inline constexpr std::size_t usual_page = 20 * MiB;

// For weights and caches, which are freed together, and whose every page costs at each pause.
// A small block that takes their place then pins only a small share of the card.
constexpr std::size_t largest_page_of_state(std::size_t card) {
  return std::max(usual_page, card / 64);
}

// For a growth of that many bytes, in a pool that can reach `ceiling`.
constexpr std::size_t page_bytes(const Load& load, std::size_t growth, std::size_t ceiling) {
  const std::size_t grown = load.held + growth, peak = std::max(grown, load.peak_held);

  // fine_pages: on a small card, what partly used pages strand decides whether a job fits.
  const std::size_t usual =
      load.follows(fine_pages) ? std::min(usual_page, ceiling / 300) : usual_page;
  if (!load.follows(large_pages)) return usual;

  // large_pages: pages grow with the pool, so that their number hardly does. They shrink again as
  // the card fills, since a few hundred of them may be partly used when it is full.
  std::size_t large = excess(ceiling / 3 * 2, peak) / 256;
  if (grown <= load.peak_held && load.follows(regrowth)) {
    // regrowth: a program that empties the cache buys its pages again and again, but it has shown
    // how much room it leaves. If it repeats itself, few of its blocks outlive a step to pin them.
    if (load.repeats)
      large = std::max(large, std::min(excess(ceiling, peak) / 8, load.peak_live / 32));
  } else if (load.holds_state) {
    large = std::min(growth, largest_page_of_state(ceiling));
  } else {
    large = std::min({large, growth, grown / 64});
  }
  return std::max(usual, large);
}

// large_pages, at their end: the next block starts in the rest of this one's last 2 MiB. A far
// smaller block between two large ones may outlive them, and should then pin no large page.
constexpr bool ends_in_a_small_page(std::size_t bytes, std::size_t previous, std::size_t page) {
  return page > usual_page && bytes % (2 * MiB) && 2 * previous <= bytes;
}

// least_growth: a large pool does not grow by slivers. But as under PyTorch, a new block of 10 MiB
// or more shares no page with the next. After a trim the pool returns to its old size in steps that
// lengthen, and that shorten again as it gets near.
constexpr std::size_t fewest_bytes_to_grow(const Load& load, std::size_t bytes,
                                           std::size_t missing) {
  const bool stands_alone = bytes >= own_segment_bytes && missing + 2 * MiB >= bytes;
  const std::size_t usual =
      load.follows(least_growth) && !stands_alone ? std::min(load.peak_held / 48, usual_page) : 0;
  if (!load.follows(regrowth)) return usual;
  const std::size_t regrown = excess(load.held, load.held_after_trim);
  return std::max(usual, std::min(regrown / 4, (load.peak_held - load.held) / 2));
}

// ---- Growing or remapping ----

// settle: streams that keep taking each other's gaps never repeat their layout, and so never stop
// remapping. A request that borrowed in a step with remaps gets memory of its own, once, unless the
// lender has nearly all that is idle, as where streams take turns.
constexpr bool is_settling(const Load& load) { return load.follows(settle) && load.has_borrowed; }
constexpr bool lends(const Load& load, std::size_t idle) {
  return !is_settling(load) || idle > (load.held - load.live) / 20 * 19;
}

// For a large request of `bytes`, which lacks `missing` beside the best gap.
constexpr bool grows_before_remapping(const Load& load, std::size_t bytes, std::size_t missing) {
  if (is_settling(load)) return true;
  std::size_t slack = load.peak_live / 512;

  // earned_slack: each remap is a miss that more memory might have spared, and buys a little. So a
  // program that seldom remaps stays lean, and one that always does gets room until it stops. A
  // program that repeats earns a third, as its stitches will serve again.
  if (load.follows(earned_slack))
    slack += load.remaps * (MiB + load.peak_live / 2730) / (load.repeats ? 3 : 1);

  // room_to_roll: many blocks that each grow a little, as in a key-value cache, need room for only
  // a few more, and then roll through the pool.
  if (load.follows(room_to_roll) && bytes < load.peak_live / 50) slack += 4 * bytes;
  return load.held + missing <= load.peak_live + slack;
}

// least_remap: remapping strands the ends of the gaps that it draws on. For little, growing wastes
// less.
constexpr bool is_worth_remapping(const Load& load, std::size_t idle) {
  return !load.follows(least_remap) || idle >= 64 * MiB;
}

// exchange_pages: small blocks have pages of their own, and just grow while that is little. Past
// that, idle large pages are released in exchange, `exchanged_bytes` at a time.
constexpr bool grows_for_small_blocks(const Load& load) {
  const std::size_t allowance = std::min(load.peak_live / 32, 128 * MiB);
  return !load.follows(exchange_pages) || load.small_pages <= allowance / 2 ||
         load.held <= load.peak_live + allowance;
}
inline constexpr std::size_t exchanged_bytes = 128 * MiB;

// separate_lone_blocks: a lone block between far larger ones tends to outlive them, and would pin a
// page of theirs. A run of such blocks packs together anyway.
constexpr bool grows_separately(const Load& load, std::size_t bytes, std::size_t neighbour,
                                unsigned separate_in_a_row) {
  return load.follows(separate_lone_blocks) && bytes < own_segment_bytes &&
         8 * bytes <= neighbour && separate_in_a_row < 2;
}

// hand_over: a stream that lends this much without allocating has handed its work over, and gives
// up all its gaps. For less, one free by the borrower could put a huge gap behind a fence.
constexpr bool gives_up_all(const Load& load, unsigned loans_in_a_row, std::size_t lent,
                            std::size_t idle) {
  return load.follows(hand_over) && loans_in_a_row > 8 && 16 * lent >= idle;
}

}  // namespace rmm_ext::policy
