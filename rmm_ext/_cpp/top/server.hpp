// Answers `rmm-ext top` from a thread of its own, which needs neither the GIL nor the driver. So a
// job that hangs still answers.
//
// The thread listens on the abstract Unix socket "rmm_ext-top-UID-PID-RANDOM", which is no file and
// no port, and refuses other users. A client sends one byte. It gets the figures as JSON, and after
// an 'e' also Python's explanation, as soon as there is one. A zero byte ends each.
#pragma once

#include <string>
#include <vector>

namespace rmm_ext::top {

// Runs on a new thread, one call at a time, and takes the GIL.
using Explainer = std::string (*)(std::vector<int> devices);

// Later calls only change the rank, which is negative if unknown. A job that cannot have the socket
// or the thread runs without them.
void serve(long rank, Explainer explainer) noexcept;

}  // namespace rmm_ext::top
