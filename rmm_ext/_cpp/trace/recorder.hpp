// Records the process's memory events to one trace. All of it does nothing in a forked child of
// a process that has used CUDA.
#pragma once

#include <string>

namespace rmm_ext::trace {

// Starts listening, or updates the description. The file and its writer thread only come into
// being with the first event, so a process that never allocates leaves nothing and can fork.
// Until then, `path` can change too. `keep_bytes` bounds the trace, unless it is zero.
void record(const std::string& path, const std::string& description_json, std::size_t keep_bytes);

// Marks the end of an optimizer's step, on each device that has had an event.
void mark_step();

// Writes what is buffered, marks the trace as complete, and stops for good.
void finish();

}  // namespace rmm_ext::trace
