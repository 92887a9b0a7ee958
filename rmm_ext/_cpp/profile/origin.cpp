#include "profile/origin.hpp"

#include <ranges>

#include "profile/site_rules.hpp"

namespace rmm_ext {
namespace {

auto frames_of(const Stack& stack) {
  return std::views::transform(stack.frames, [](const auto& frame) -> auto& { return *frame; });
}

}  // namespace

Origin origin_of(const Stack& stack, Client client) {
  const auto frames = frames_of(stack);
  Origin origin{{"", stack.node, 0, mix(0, stack.node)}, "torch", 0};
  if (!frames.empty()) origin.frame = frames[site_rules::site_index(frames)];
  if (client != Client::torch) origin.library = site_rules::caller_of_rmm(frames);
  origin.id = mix(origin.frame.id, origin.library);
  return origin;
}

std::vector<Frame> callers_of_site(const Stack& stack) {
  std::vector<Frame> callers;
  const auto frames = frames_of(stack);
  if (frames.empty()) return callers;
  const std::size_t site = site_rules::site_index(frames);
  for (const Frame& frame : frames | std::views::drop(site + 1))
    if (frame.id != frames[site].id && site_rules::package_of(frame.file).empty())
      callers.push_back(frame);
  return callers;
}

}  // namespace rmm_ext
