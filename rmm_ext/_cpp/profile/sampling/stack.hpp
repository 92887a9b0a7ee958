// Who asked for memory, as text that outlives the code. Any thread may read it, without the GIL.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace rmm_ext {

struct Frame {
  std::string file, function;  // valid UTF-8
  int line;
  std::uint64_t id;  // a hash of the rest
};

struct Stack {
  std::vector<std::shared_ptr<const Frame>> frames;  // innermost first; none without Python
  std::string node;                                  // of autograd; empty outside a backward pass
  std::uint64_t id;                                  // a hash of the rest, and never zero
};

}  // namespace rmm_ext
