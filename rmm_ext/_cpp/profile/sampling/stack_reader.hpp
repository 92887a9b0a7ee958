#pragma once

#include <atomic>
#include <unordered_map>

#include "base/hash.hpp"
#include "profile/sampling/python_frames.hpp"
#include "profile/sampling/stack.hpp"

namespace rmm_ext {

// The mangled type name of the autograd node that this thread is running, or null.
using NodeFinder = const char* (*)() noexcept;
extern std::atomic<NodeFinder> node_finder;

// Where this thread is. Equal fingerprints have equal stacks, and take far less time to get.
struct Whereabouts {
  Whereabouts() noexcept {
    if (const NodeFinder find = node_finder.load(std::memory_order_relaxed)) node_type = find();
    fingerprint = mix(python_frames::fingerprint(), std::uintptr_t(node_type));
  }

  const char* node_type = nullptr;
  std::uint64_t fingerprint;
};

// Puts this thread's stack into words. Stacks share their frames, of which it remembers some.
class StackReader {
 public:
  std::shared_ptr<const Stack> read(const Whereabouts& here);

 private:
  struct Known {
    std::shared_ptr<const Frame> frame;
    std::string node;  // if it is the `backward` of an autograd.Function
  };

  std::unordered_map<std::uint64_t, Known> known_;                          // by fingerprint
  std::unordered_map<std::uint64_t, std::shared_ptr<const Frame>> frames_;  // by id
};

}  // namespace rmm_ext
