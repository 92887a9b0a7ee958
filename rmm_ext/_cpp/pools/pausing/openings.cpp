#include "pools/pausing/openings.hpp"

#include <signal.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <set>

namespace rmm_ext::openings {
namespace {

std::mutex lock;
// The thread that serves receivers runs until the process ends.
auto& by_process = *new std::map<pid_t, std::multiset<std::pair<std::uintptr_t, std::size_t>>>;

// Also if its parent has yet to collect its status.
bool has_ended(pid_t process) {
  if (process == 0) return false;
  if (kill(process, 0) != 0) return errno == ESRCH;
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string line; std::getline(status, line);)
    if (line.starts_with("State:")) return line.ends_with("(zombie)");
  return false;
}

void forget_ended() {
  std::erase_if(by_process, [](const auto& entry) { return has_ended(entry.first); });
}

}  // namespace

void add(Opening opening) {
  std::lock_guard guard(lock);
  if (!by_process.contains(opening.process)) forget_ended();
  by_process[opening.process].emplace(opening.address, opening.bytes);
}

void remove(Opening opening) noexcept {
  std::lock_guard guard(lock);
  if (const auto found = by_process.find(opening.process); found != by_process.end())
    found->second.extract({opening.address, opening.bytes});
}

std::vector<Opening> all() {
  std::lock_guard guard(lock);
  forget_ended();
  std::vector<Opening> open;
  for (const auto& [process, ranges] : by_process)
    for (const auto& [address, bytes] : ranges) open.push_back({{address, bytes}, process});
  return open;
}

}  // namespace rmm_ext::openings
