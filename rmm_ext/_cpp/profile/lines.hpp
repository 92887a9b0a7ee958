// From a device's samples to the lines that hold its memory.
#pragma once

#include <set>

#include "device/device.hpp"
#include "profile/origin.hpp"

namespace rmm_ext {

struct Line {
  std::uint64_t id;  // of its origin
  Frame frame;
  std::string library;
  std::size_t bytes, blocks;
  bool is_estimated;
  std::vector<std::string> nodes{};  // of autograd, largest first
  std::vector<Frame> frames{};       // of the stack that holds the most, innermost first
  std::vector<Frame> callers{};      // those of them that are further out, and the user's
  std::vector<std::pair<Frame, std::size_t>> model_frames{};  // with their bytes, largest first
};

struct Lines {
  std::vector<Line> largest;
  std::size_t more = 0, bytes_of_more = 0;
  // Every live byte, largest share first. Those of no known library are under "other".
  std::vector<std::pair<std::string, std::size_t>> by_library;
};

// The live blocks that have pages. A paused one takes no memory, so its line is not to blame.
struct Resident {
  std::size_t torch_bytes, other_bytes;
  std::set<const Region*> paused;     // null for what is in no region
  std::set<const Tally*> unmapped{};  // with a block whose pages its own allocator has taken
  std::set<const void*> unmapped_blocks{};
};

// The caller holds the device's lock.
Lines find_lines(const Profile& profile, const Resident& resident, std::size_t top);

}  // namespace rmm_ext
