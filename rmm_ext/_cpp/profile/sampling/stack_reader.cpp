#include "profile/sampling/stack_reader.hpp"

#include <cxxabi.h>

#include <cstdlib>

namespace rmm_ext {
namespace {

constexpr std::size_t most_known_frames = 1 << 14;
constexpr std::string_view python_node = "PyNode";

// "torch::autograd::generated::MmBackward0" is what `grad_fn.name()` calls "MmBackward0".
std::string node_of_type(const char* mangled) {
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::string_view name = plain ? plain.get() : mangled;
  const std::size_t scope = name.rfind("::", name.find('<'));
  return std::string(scope == name.npos ? name : name.substr(scope + 2));
}

// A PyNode tells its name only under the GIL, but that of the method "Scale.backward" is always
// "ScaleBackward".
std::string node_of_method(std::string_view method) {
  constexpr std::string_view suffix = ".backward";
  if (!method.ends_with(suffix)) return {};
  method.remove_suffix(suffix.size());
  const std::string_view owner = method.substr(method.rfind('.') + 1);
  return owner == "Tensor" || owner == "<locals>" ? "" : std::string(owner) + "Backward";
}

}  // namespace

std::atomic<NodeFinder> node_finder{nullptr};

std::shared_ptr<const Stack> StackReader::read(const Whereabouts& here) {
  if (known_.size() > most_known_frames) {
    known_.clear();
    frames_.clear();
  }
  auto stack = std::make_shared<Stack>();
  if (here.node_type) stack->node = node_of_type(here.node_type);
  const python_frames::Walk walk;
  stack->frames.reserve(walk.places().size());
  std::uint64_t id = 0;
  for (const python_frames::Place& place : walk.places()) {
    Known& known = known_[place.fingerprint];
    if (!known.frame) {
      auto [file, function, qualified_name, line] = walk.describe(place);
      const std::uint64_t frame_id = mix(mix(mix(0, file), function), line);
      known.node = node_of_method(qualified_name);
      auto& frame = frames_[frame_id];
      if (!frame) frame = std::make_shared<Frame>(Frame{file, function, line, frame_id});
      known.frame = frame;
    }
    if (stack->node == python_node && !known.node.empty()) stack->node = known.node;
    stack->frames.push_back(known.frame);
    id = mix(id, known.frame->id);
  }
  stack->id = mix(id, stack->node) | 1;
  return stack;
}

}  // namespace rmm_ext
