// A thread's own Python frames, read without the GIL. They cannot change while the thread is in
// here, and each keeps its code alive.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace rmm_ext::python_frames {

inline constexpr std::size_t deepest = 256;  // the outer frames of a deeper stack are left out

// With the GIL. False if this process runs no interpreter whose frames we know.
bool start() noexcept;
// Before the interpreter frees the frames of its daemon threads. From then on there are none.
void stop() noexcept;

// Equal for stacks that are at the same instructions of the same code. It reads no text.
std::uint64_t fingerprint() noexcept;

struct Place {
  std::uint64_t fingerprint;  // of this frame alone
  const char *code, *instruction;
};
struct Text {
  std::string file, function, qualified_name;  // valid UTF-8
  int line;
};

// The frames, innermost first. They may be described while this lives.
class Walk {
 public:
  Walk();
  Walk(const Walk&) = delete;
  ~Walk();

  const std::vector<Place>& places() const noexcept { return places_; }
  Text describe(const Place& place) const;

 private:
  std::vector<Place> places_;
};

bool are_readable() noexcept;
// Where a frame object's frame lies. That changes once, when it returns.
const char* frame_of(const void* frame_object) noexcept;
const char* instruction_of(const char* frame) noexcept;

struct Running {
  const char *address, *instruction;
  bool is_generator;  // or a coroutine
};
// Whether `test` accepts one of the frames. It sees them innermost first, however deep the stack.
bool any_running(const std::function<bool(const Running&)>& test) noexcept;

}  // namespace rmm_ext::python_frames
