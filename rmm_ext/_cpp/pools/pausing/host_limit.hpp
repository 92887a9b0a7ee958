// The memory limit of this process's container: its cgroup, of version 1 or 2. The driver does not
// know of it, and Linux kills a process that pins more.
#pragma once

#include <string>

#include "base/units.hpp"

namespace rmm_ext {

struct HostLimit {
  // Of the cgroup and its ancestors, the one that leaves the least room.
  static HostLimit read();

  std::size_t bytes = unlimited;
  std::size_t room = unlimited;  // counting the page cache, which Linux would evict
  std::string folder;
};

// Where `cgroup` and `mountinfo` are read. Tests point it elsewhere.
extern "C" const char* rmm_ext_proc_self;

// The ranks of a job pause together, and each would count on the same room. So where room is
// scarce they take turns: the next reads the limit once this object is destroyed.
class HostRoom {
 public:
  explicit HostRoom(std::size_t wanted_bytes);
  HostRoom(const HostRoom&) = delete;
  ~HostRoom() { unlock(); }

  HostLimit limit = HostLimit::read();

 private:
  void unlock() noexcept;

  int lock_ = -1;
};

}  // namespace rmm_ext
