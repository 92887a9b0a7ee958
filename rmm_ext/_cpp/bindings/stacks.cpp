#include "bindings/stacks.hpp"

#include "bindings/api.h"
#include "pools/pools.hpp"

namespace rmm_ext {

static std::atomic<Adviser> adviser{nullptr};

void set_adviser(Adviser advise) noexcept { adviser = advise; }

void set_sampling_interval(int index, std::size_t bytes) {
  Device& device = Device::of(index);
  Device::Guard guard(device);
  Sampler& sampler = Profile::of(index).sampler;
  if (bytes != sampler.interval()) sampler.set_interval(bytes);
}

Explanation explain(int index, std::size_t top) {
  Device& device = Device::of(index);
  Pools& pools = Pools::of(index);
  Device::Guard guard(device);
  pools.recovery.collect(guard, false);
  return explain_locked(device, top, has_context(index), /*lists_blocks=*/true);
}

std::vector<Frame> frames_here() {
  std::vector<Frame> frames;
  const auto stack = StackReader().read({});
  for (const auto& frame : stack->frames) frames.push_back(*frame);
  return frames;
}

}  // namespace rmm_ext

std::vector<char> rmm_ext_advise(int device, size_t bytes, const char* failure) {
  std::string message = failure;
  const rmm_ext::Adviser advise = rmm_ext::adviser;
  if (advise && rmm_ext::phase == rmm_ext::Phase::running) advise(device, bytes, message);
  return {message.c_str(), message.c_str() + message.size() + 1};
}

void rmm_ext_name_autograd_nodes(const char* (*running)() noexcept) {
  rmm_ext::node_finder = running;
}
