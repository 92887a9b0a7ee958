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
  if (const auto site = site_rules::site_index(frames)) origin.frame = frames[*site];
  if (const auto model = site_rules::model_index(frames)) origin.model_frame = frames[*model];
  if (client != Client::torch) origin.library = site_rules::caller_of_rmm(frames);
  origin.id = mix(origin.frame.id, origin.library);
  return origin;
}

std::vector<Frame> callers_of_site(const Stack& stack) {
  std::vector<Frame> callers;
  const auto frames = frames_of(stack);
  const auto site = site_rules::site_index(frames);
  if (!site) return callers;
  for (const Frame& frame : frames | std::views::drop(*site + 1))
    if (frame.id != frames[*site].id && site_rules::package_of(frame.file).empty())
      callers.push_back(frame);
  return callers;
}

}  // namespace rmm_ext
