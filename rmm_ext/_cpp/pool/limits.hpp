// Sizes and bounds of the pool's bookkeeping. The trade of time for memory is in policy.hpp.
#pragma once

#include <algorithm>

#include "base/units.hpp"

namespace rmm_ext::limits {

// The driver allows about 524,000 mappings on a machine, and all processes share them. A second
// mapping is one beyond a page's own: in a stitch, or at the address that the page has left. Past
// the lower number the oldest go, which takes until the GPU has caught up.
inline constexpr std::size_t second_mappings_kept = 12288, most_second_mappings = 16384;
inline constexpr std::size_t remembered_signatures = 1 << 16;

// An initial size asks for no driver calls later, so some of it is in pages for small blocks.
constexpr std::size_t initial_small_bytes(std::size_t initial) {
  return std::min(initial / 32, 256 * MiB);
}

// The segment for a block that fits none. These are PyTorch's sizes, which code that counts a
// MemPool's segments has come to expect.
constexpr std::size_t segment_bytes(std::size_t bytes) {
  return size_of(bytes) == large && bytes < own_segment_bytes ? 20 * MiB : round_up(bytes, 2 * MiB);
}

// Creating gigabytes of pages only to find that the last does not fit is slow.
constexpr bool asks_before_growing(std::size_t bytes) { return bytes > 1024 * MiB; }

// How many addresses to reserve at a time: room for the pool and for second mappings.
constexpr std::size_t addresses_for(std::size_t ceiling) { return 4 * ceiling; }

// A hole this large is kept for a stream to grow into, so other streams put no block in it.
constexpr bool is_room_to_grow(std::size_t hole, std::size_t held, std::size_t bytes) {
  return hole > held + 2 * bytes;
}

// How much to take over from other lanes for a stitch or a move: gaps strand their ends.
constexpr std::size_t bytes_to_adopt(std::size_t bytes) { return 2 * bytes; }

// With more lanes than this, most belong to streams that have come and gone.
constexpr bool too_many_lanes(std::size_t count) { return count > 48; }

// Sending pages home and fetching them takes host time for each run. Those of a long stitch stay in
// it until another request misses them.
constexpr bool keeps_pages(std::size_t runs) { return runs > 32; }

}  // namespace rmm_ext::limits
