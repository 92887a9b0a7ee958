#pragma once

#include <atomic>
#include <string>

namespace rmm_ext {

// A name under which memory is kept apart. Never destroyed, and any thread may read it.
struct Region {
  // Makes it at first use. Throws std::invalid_argument if it exists with the other `legacy_ipc`.
  static const Region& named(const std::string& name, bool legacy_ipc);
  static const Region& existing(const std::string& name);  // throws std::invalid_argument

  std::string name;  // printable UTF-8
  bool legacy_ipc;   // its memory comes from cudaMalloc
  unsigned number;   // from 1, in order of first use
  // It does not grow into this much of a GPU's free memory, except at a resume.
  mutable std::atomic<std::size_t> margin_bytes{0};
};

}  // namespace rmm_ext
