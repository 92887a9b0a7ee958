// When to grow, borrow or move pages. Every threshold of the pool is here, with its reason.
// These functions take numbers and return a decision; they have no state.
#pragma once

#include <algorithm>

#include "base/units.hpp"

namespace rmm_ext::policy {

// ---- Repetition ----

enum class Repetition {
  novel,      // nothing says that this request will come again
  recurring,  // it has come before, so what is paid for it now can serve again
  steady,     // whole steps have come many times: paying once more would mean paying for ever
};

// Stitches need two or three steps to settle, and growth that follows needs a few more.
inline constexpr unsigned visits_until_steady = 5;

// The counts are out of the last 64 signatures. Many signatures recur within one step, so only a
// long run of familiar ones shows that steps do. And a known signature may have lost its slot.
constexpr Repetition repetition(bool is_known, int known, int familiar) {
  if (familiar > 56) return Repetition::steady;
  return is_known || known > 48 ? Repetition::recurring : Repetition::novel;
}

// The large requests since the sizes last came in a new order.
struct Streak {
  std::size_t requests = 0, bytes = 0;
  std::size_t requests_before = 0, peak = 0;
};

// Whether steps repeat while the live bytes creep. Layers repeat too, so it must have gone on for
// much longer than all that came before, or than any step. And a loop that only fills is no step.
constexpr bool drifts(int known, const Streak& streak) {
  return known <= 48 && streak.bytes > 4 * streak.peak &&
         streak.requests > std::min<std::size_t>(3 * streak.requests_before, 1 << 16);
}

struct Load {
  std::size_t live, peak, held;  // `peak` is of live bytes, since the last trim
  std::size_t small_pages;       // the part of `held` that was created for small blocks
  Repetition repetition;
  std::size_t novel_bytes = 0;  // of all novel requests since the last trim
};

// ---- Growing ----

// Every page costs driver calls, and every block that lives long pins one. At the size of
// PyTorch's expandable segments, survivors pin no more than they would there.
inline constexpr std::size_t largest_page = 20 * MiB;

// The largest page to create. Under a low ceiling they are small, as stranded bytes matter more.
constexpr std::size_t page_bytes(std::size_t held, std::size_t ceiling, std::size_t granule) {
  const std::size_t bytes = std::min(std::clamp(held / 64, 16 * MiB, largest_page), ceiling / 2048);
  return std::max(round_down(bytes, granule), granule);
}

// A program that keeps emptying the cache buys its pages again and again, but it has also shown how
// much room it leaves. If it repeats itself, it is not gathering survivors either.
constexpr std::size_t regrown_page_bytes(unsigned trims, std::size_t spare, Repetition repetition) {
  return trims < 2
             ? 0
             : std::min(spare / 4, repetition == Repetition::novel ? largest_page : 128 * MiB);
}

// A large pool does not grow by slivers.
constexpr std::size_t least_growth(std::size_t peak_held, std::size_t page, std::size_t granule) {
  return std::min(round_up(peak_held / 96, granule), page);
}

// How far past its peak the pool grows rather than move pages. Once novel requests have filled it
// dozens of times, the program is never going to repeat, and every move is a tax. PyTorch's
// allocators hold more than a sixteenth too much of such a program.
constexpr std::size_t slack(const Load& load) {
  return load.peak / 512 + std::min(excess(load.novel_bytes, 64 * load.peak) / 256, load.peak / 16);
}

// Whether to grow before looking for idle pages. Small blocks may go further: a page for them is
// tiny, and taking one can split a large gap. But they would add gigabytes to a large pool that is
// mostly idle.
constexpr bool prefers_to_grow(const Load& load, Size size, std::size_t bytes) {
  if (load.repetition == Repetition::steady && size == large) return true;
  if (size == large) return load.held + bytes <= load.peak + slack(load);
  const std::size_t allowance = std::min(load.peak / 32, 128 * MiB);
  return load.small_pages <= allowance / 2 || load.held <= load.peak + allowance;
}

// Past that, idle large pages are exchanged for small ones, this many bytes at a time.
inline constexpr std::size_t exchanged_bytes = 128 * MiB;

// An initial size asks for no driver calls later, so some of it is in pages for small blocks.
constexpr std::size_t initial_small_bytes(std::size_t initial) {
  return std::min(initial / 32, 256 * MiB);
}

// A lone block between far larger ones tends to outlive them, and would pin a page of theirs. A
// run of such blocks packs together anyway.
constexpr bool grows_separately(std::size_t bytes, std::size_t neighbour,
                                unsigned separate_in_a_row) {
  return bytes < 10 * MiB && 8 * bytes <= neighbour && separate_in_a_row < 2;
}

// The segment for a block that fits none. These are PyTorch's sizes, which code that counts a
// MemPool's segments has come to expect.
constexpr std::size_t segment_bytes(std::size_t bytes) {
  return size_of(bytes) == large && bytes < 10 * MiB ? 20 * MiB : round_up(bytes, 2 * MiB);
}

// Creating gigabytes of pages only to find that the last does not fit is slow.
constexpr bool asks_before_growing(std::size_t bytes) { return bytes > 1024 * MiB; }

// Room for the pool and the addresses that it vacates. Only freak layouts need a second range.
constexpr std::size_t addresses_for(std::size_t ceiling) { return 4 * ceiling; }

// A hole this large is somebody's room to grow, and no place for a stray block.
constexpr bool is_room_to_grow(std::size_t hole, std::size_t held, std::size_t bytes) {
  return hole > held + 2 * bytes;
}

// ---- Lanes ----

// A lane that lends this much without allocating has handed the work over, and gives up all it has.
// For less, one free by the borrower could put a huge gap behind a fence that its owner must pass.
constexpr bool gives_up_all(unsigned loans_in_a_row, std::size_t lent, std::size_t idle) {
  return loans_in_a_row > 8 && 16 * lent >= idle;
}

// What streams that run side by side take from each other depends on timing, so their layout would
// never repeat. Once requests recur, a lane keeps what it has needed, unless that is much.
constexpr bool lane_keeps(const Load& pool, std::size_t idle, std::size_t live, std::size_t peak) {
  return pool.repetition != Repetition::novel && idle < pool.held / 4 &&
         idle + live <= peak + peak / 8 + 64 * MiB;
}

// How much to take over from other lanes for a stitch or a move: gaps strand their ends.
constexpr std::size_t bytes_to_adopt(std::size_t bytes) { return 2 * bytes; }

// With more lanes than this, most belong to streams that have come and gone.
constexpr bool too_many_lanes(std::size_t count) { return count > 48; }

// ---- Moving ----

// A move strands the ends of the gap that it draws on, and for little, growing wastes less. What
// recurs is only stitched, and paid for once.
constexpr bool worth_moving(Repetition repetition, std::size_t bytes, std::size_t idle) {
  if (repetition != Repetition::novel) return idle > 0;
  return idle >= 64 * MiB || (bytes >= 64 * MiB && 3 * idle >= bytes);
}

// Many blocks that each grow a little, as in a key-value cache, need room for only a few more, and
// then roll through the pool. Moves would break the row apart.
constexpr std::size_t smallest_before_growth(std::size_t bytes) { return bytes - bytes / 16; }
constexpr bool is_a_growing_row(std::size_t blocks) { return blocks >= 8; }
constexpr bool needs_room_to_roll(const Load& load, std::size_t bytes) {
  return load.held < load.peak + 8 * bytes;
}

// Unmapping can stall, and a vacated address costs no memory: so wait until there are many.
constexpr bool recycles_addresses(std::size_t vacated, const Load& load) {
  return vacated > 2 * load.held && load.repetition != Repetition::steady;
}
constexpr bool is_running_out_of_addresses(std::size_t vacated, std::size_t cap) {
  return vacated > 16 * cap;
}

// ---- Stitching ----

// Where sizes never recur, moving for good is far cheaper: the gap that it makes serves them all.
// So only the first few novel requests are stitched, in case a step is about to repeat.
constexpr bool stitches_on_trust(std::size_t so_far) { return so_far < 8; }

// While a model's layers fill the pool, their scratch blocks must leave no holes between what
// each layer keeps. Such stitches are short, and the pool is seldom at its peak. But a stitch maps
// all its pages, and a move only those that some gap is missing.
constexpr bool always_stitches(const Load& load, std::size_t bytes, std::size_t missing) {
  return bytes <= load.held / 8 && 4 * missing >= bytes &&
         load.live + bytes > load.peak - load.peak / 16;
}

// Sending pages home and fetching them takes time for each run. Those of a long stitch stay in it
// until another request misses them.
constexpr bool keeps_pages(std::size_t runs) { return runs > 32; }

// A stitch costs only addresses, but a trim must unmap them all. A step that repeats needs every
// one of its own.
constexpr bool too_many_stitches(const Load& load, std::size_t count, std::size_t bytes) {
  return count > 4096 || bytes > (load.repetition == Repetition::novel ? 8 : 128) * load.held;
}
inline constexpr std::size_t remembered_signatures = 1 << 16;

}  // namespace rmm_ext::policy
