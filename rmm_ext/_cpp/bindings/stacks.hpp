// What Cython needs of sampling and explaining.
#pragma once

#include "profile/explanation.hpp"

namespace rmm_ext {

void set_sampling_interval(int device, std::size_t bytes);  // as for a Sampler
Explanation explain(int device, std::size_t top);
std::vector<Frame> frames_here();  // as a sample would have them

// Rewrites the message of PyTorch's out-of-memory error. It takes the GIL, and never throws.
using Adviser = void (*)(int device, std::size_t request_bytes, std::string& message);
void set_adviser(Adviser adviser) noexcept;

}  // namespace rmm_ext
