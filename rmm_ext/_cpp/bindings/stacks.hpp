// What Cython needs of sampling and explaining.
#pragma once

#include "profile/explanation.hpp"

namespace rmm_ext {

void set_sampling_interval(int device, std::size_t bytes);  // as for a Sampler
Explanation explain(int device, std::size_t top);
std::vector<Frame> frames_here();  // as a sample would have them

}  // namespace rmm_ext
