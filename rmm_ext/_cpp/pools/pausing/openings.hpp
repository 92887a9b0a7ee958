// Which of this process's pages other processes have mapped. Any thread may call these.
#pragma once

#include <sys/types.h>

#include <vector>

#include "base/units.hpp"

namespace rmm_ext::openings {

struct Opening : Range {
  pid_t process;  // zero if it has no number in our namespace
};

void add(Opening opening);
void remove(Opening opening) noexcept;
std::vector<Opening> all();  // less those of processes that have ended

}  // namespace rmm_ext::openings
