// The line and the library that a stack's blocks are counted under, by site_rules.hpp.
#pragma once

#include <optional>

#include "profile/sampling/profile.hpp"

namespace rmm_ext {

struct Origin {
  Frame frame;  // without a frame to blame, it has only the autograd node, as its function
  std::string library;
  std::uint64_t id;  // a hash of those two
  std::optional<Frame> model_frame{};
};

Origin origin_of(const Stack& stack, Client client);
std::vector<Frame> callers_of_site(const Stack& stack);  // in the user's code, innermost first

}  // namespace rmm_ext
