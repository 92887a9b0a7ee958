#include "pools/pausing/host_limit.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

namespace rmm_ext {

const char* rmm_ext_proc_self = "/proc/self";

namespace {

struct CgroupFiles {
  const char *limit, *usage, *prefix_in_stat;
};
constexpr CgroupFiles cgroup_v1{"/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"};
constexpr CgroupFiles cgroup_v2{"/memory.max", "/memory.current", ""};

constexpr std::size_t no_cgroup_limit = std::size_t(1) << 62;  // version 1 writes nearly 2^63
constexpr std::size_t most_ranks_in_a_container = 16;

std::size_t number_in(const std::string& path, std::size_t otherwise) {
  std::size_t number = 0;
  return std::ifstream(path) >> number ? number : otherwise;  // version 2 writes "max"
}

bool lists_memory(const std::string& names) {
  return (',' + names + ',').find(",memory,") != std::string::npos;
}

HostLimit limit_of_cgroup(const std::string& folder, const CgroupFiles& files) {
  std::size_t limit = number_in(folder + files.limit, unlimited), cached = 0, bytes = 0;
  const std::string prefix = files.prefix_in_stat;
  std::ifstream stat(folder + "/memory.stat");
  for (std::string name; stat >> name >> bytes;) {
    if (name == prefix + "active_file" || name == prefix + "inactive_file") cached += bytes;
    if (name == "hierarchical_memory_limit") limit = std::min(limit, bytes);
  }
  if (limit >= no_cgroup_limit) return {};
  const std::size_t room = excess(limit, excess(number_in(folder + files.usage, 0), cached));
  // Leave some for page tables, and for the process to go on.
  return {limit, excess(room, room / 128 + 32 * MiB), folder};
}

// This process's cgroup in one hierarchy, or nothing.
std::string own_cgroup(bool is_v2) {
  std::ifstream lines(rmm_ext_proc_self + std::string("/cgroup"));
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);)
    if (is_v2 ? controllers.empty() : lists_memory(controllers)) return path;
  return "";
}

}  // namespace

HostLimit HostLimit::read() {
  HostLimit tightest;
  std::ifstream mounts(rmm_ext_proc_self + std::string("/mountinfo"));
  for (std::string line; std::getline(mounts, line);) {
    const std::size_t dash = line.find(" - cgroup");
    if (dash == std::string::npos) continue;
    std::string skipped, root, mount, type, options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> root >> mount;
    std::istringstream(line.substr(dash)) >> skipped >> type >> skipped >> options;
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && !lists_memory(options)) continue;

    // A container may have only its own part of the hierarchy mounted.
    if (root == "/") root.clear();
    std::string path = own_cgroup(is_v2);
    path = path.starts_with(root + '/') ? path.substr(root.size()) : "";
    for (;; path.erase(path.rfind('/'))) {
      HostLimit limit = limit_of_cgroup(mount + path, is_v2 ? cgroup_v2 : cgroup_v1);
      if (limit.room < tightest.room) tightest = std::move(limit);
      if (path.empty()) break;
    }
  }
  return tightest;
}

HostRoom::HostRoom(std::size_t wanted_bytes) {
  if (wanted_bytes <= limit.room / most_ranks_in_a_container || wanted_bytes > limit.room) return;
  lock_ = open(limit.folder.c_str(), O_RDONLY | O_CLOEXEC);
  while (lock_ >= 0 && flock(lock_, LOCK_EX) && errno == EINTR) continue;
  try {
    limit = HostLimit::read();
  } catch (...) {
    unlock();
    throw;
  }
}

void HostRoom::unlock() noexcept {
  if (lock_ < 0) return;
  flock(lock_, LOCK_UN);  // a fork may have a copy of the descriptor
  close(lock_);
}

}  // namespace rmm_ext
