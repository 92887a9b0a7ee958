// The line and the library that a stack's blocks are counted under, by site_rules.hpp.
#pragma once

#include "profile/sampling/profile.hpp"

namespace rmm_ext {

struct Origin {
  Frame frame;  // without Python frames, it has only the autograd node, as its function
  std::string library;
  std::uint64_t id;  // a hash of the rest
};

Origin origin_of(const Stack& stack, Client client);
std::vector<Frame> callers_of_site(const Stack& stack);  // in the user's code, innermost first

}  // namespace rmm_ext
