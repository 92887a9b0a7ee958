// One seed's program: a pool with random options, used at random by PyTorch (through the ledger)
// and by other libraries (through the RMM resource).
#pragma once

#include <string>

#include "gpu.hpp"

namespace model {

struct Plan {
  std::uint64_t seed = 0;
  long operations = 2000;  // for each seed, over all threads
  int threads = 1;
  bool faults = false;
  bool pauses = false;   // with regions, pauses and overflow
  bool crosses = false;  // uses MemPools, changes settings and replaces its pool
  std::string mutation;
};

// Ends the process at the first violation. The core's state is global: run one in a process.
void run(const Plan& plan);

}  // namespace model
