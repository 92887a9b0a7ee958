// Where all of a GPU's memory is, for `explain()` and the out-of-memory error.
#pragma once

#include "pools/members/member.hpp"
#include "profile/lines.hpp"

namespace rmm_ext {

// One of PyTorch's live blocks, or a sampled block of another library.
struct LiveBlock {
  std::uintptr_t address;
  std::size_t requested_bytes, weight;  // the weight is zero unless it was sampled
  bool is_torch;
  std::shared_ptr<const Stack> stack{};
  std::uint64_t line = 0;  // the id of the line that it counts under
};

struct Explanation {
  int device;
  Lines lines;
  std::vector<LiveBlock> blocks{};  // if asked for, and without those that are paused
  // With the live bytes, these add up to the total and the overflow.
  std::size_t graph_bytes = 0, stranded_bytes = 0, idle_bytes = 0;
  std::size_t outside_bytes = 0, free_bytes = 0, total_bytes = 0, overflow_bytes = 0;
  bool knows_free_bytes = false;

  // By region: the pages held, and those that a resume needs. The main pool's name is empty.
  std::map<std::string, std::size_t> region_bytes{}, paused_bytes{};

  std::size_t held_bytes = 0;
  Budget::Cap cap{};
  bool has_pool = false, is_capturing = false, samples = true;
};

class Members;
Resident resident_in(const Members& members);  // the caller holds the lock

// The caller holds the lock. Asking for the free bytes opens a context, if there is none.
Explanation explain_locked(Device& device, std::size_t top, bool asks_free_bytes,
                           bool lists_blocks = false);

// What the account has a row for, with the bytes.
std::vector<std::pair<std::string, std::size_t>> account_rows(const Explanation& explanation);
std::string account_title(const Explanation& explanation);
std::vector<std::pair<std::string, std::size_t>> region_rows(const Explanation& explanation);
std::string place_of(const Frame& frame);
std::string place_of(const Line& line);
std::string to_text(const Explanation& explanation);
std::string cure_for(std::size_t request_bytes, const Explanation& explanation);
// Empty if the request failed only because too much is live.
std::string cure_other_than_less_memory(std::size_t request_bytes, const Explanation& explanation);
// What could still be allocated, on the GPU and under the cap.
std::size_t available_bytes(const Explanation& explanation);

// The reason, and after it the lines, the account and the cure. The caller holds the lock.
std::string explain_failure(const char* reason, Device& device, std::size_t request_bytes);
// The same, once every step of the recovery has failed. It also counts and records the failure.
std::string report_failure(const char* reason, Device& device, const Request& request,
                           Family* family);

}  // namespace rmm_ext
