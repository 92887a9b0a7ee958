// One wheel serves every Python, and needs no compiler, so the few offsets that CPython's internal
// headers would give are listed here. They are fixed within a minor release.
#include "profile/sampling/python_frames.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "base/hash.hpp"

namespace rmm_ext::python_frames {
namespace {

struct Layout {
  unsigned version;
  int c_frame;                    // in PyThreadState; zero if that has the current frame itself
  int current_frame;              // in _PyCFrame, or else in PyThreadState
  int code, previous, owner;      // in _PyInterpreterFrame
  int first_traceable, bytecode;  // in PyCodeObject
};
constexpr Layout layouts[] = {
    {0x030b, 56, 8, 32, 48, 69, 168, 184},
    {0x030c, 56, 0, 0, 8, 70, 176, 192},
    {0x030d, 0, 72, 0, 8, 70, 184, 200},
    {0x030e, 0, 72, 0, 8, 74, 192, 208},
};
// These are the same in all of them.
constexpr int frame_instruction = 56;
constexpr int code_file = 112, code_name = 120, code_qualified_name = 128;
constexpr int type_basic_size = 32, type_dealloc = 48;
constexpr char owned_by_generator = 1, first_hidden_owner = 3;
constexpr int code_unit = 2;
constexpr int code_destroyed = 1;  // a PyCodeEvent

constexpr std::ptrdiff_t longest_text = 1024;

Layout layout;
struct {
  const char* (*thread_state)();
  int (*line_at)(const char* code, int offset);
  std::ptrdiff_t (*text_length)(const char* text);
  std::uint32_t (*character_at)(const char* text, std::ptrdiff_t index);
  void (*free_code)(const char* code);
} python;

std::atomic<bool> started{false};
std::atomic<int> readers{0};

// A new code object can get a dead one's address. So fingerprints change when one that has been
// described dies. The marks are by hash: a shared one costs only some describing.
std::atomic<std::uint64_t> generation{1};
std::atomic<bool> described[1 << 16];

std::atomic<bool>& mark_of(const char* code) noexcept {
  return described[mix(0, std::uintptr_t(code)) % std::size(described)];
}

int watch_code(int event, const char* code) noexcept {
  if (event == code_destroyed && mark_of(code).load() && mark_of(code).exchange(false))
    ++generation;
  return 0;
}

void free_code_and_note_it(const char* code) {
  watch_code(code_destroyed, code);
  python.free_code(code);
}

template <class T = const char*>
T field(const char* object, int offset) noexcept {
  T value;
  std::memcpy(&value, object + offset, sizeof value);
  return value;
}

template <class T>
bool find_symbol(T& pointer, const char* name) noexcept {
  return (pointer = reinterpret_cast<T>(dlsym(RTLD_DEFAULT, name)));
}

// From 3.14, the low bit says whether the frame's reference is counted.
const char* code_of(const char* frame) noexcept {
  const auto bits = field<std::uintptr_t>(frame, layout.code);
  return reinterpret_cast<const char*>(bits & ~std::uintptr_t{1});
}

bool hear_of_dead_code(char* code_type) noexcept {
  int (*add_watcher)(decltype(watch_code)*);
  void (*clear_error)();
  if (find_symbol(add_watcher, "PyCode_AddWatcher") && find_symbol(clear_error, "PyErr_Clear")) {
    if (add_watcher(watch_code) >= 0) return true;
    clear_error();  // other tools have taken every slot
    return false;
  }
  // Python 3.11 has no watchers.
  auto* dealloc = reinterpret_cast<decltype(python.free_code)*>(code_type + type_dealloc);
  python.free_code = std::exchange(*dealloc, free_code_and_note_it);
  return true;
}

// The main thread is the one that would stop us, so it need not say that it is reading.
bool is_main_thread() noexcept {
  static thread_local int known = -1;
  return known < 0 ? (known = gettid() == getpid()) : known;
}

const char* innermost_frame() noexcept {
  const char* holder = started ? python.thread_state() : nullptr;
  if (holder && layout.c_frame) holder = field(holder, layout.c_frame);
  return holder ? field(holder, layout.current_frame) : nullptr;
}

void for_each_frame(auto visit) {
  const char* frame = innermost_frame();
  const int previous = layout.previous;
  for (std::size_t left = deepest; frame && left; frame = field(frame, previous), --left)
    visit(frame);
}

// The interpreter's own frames, and one that has yet to begin, are in no traceback either.
bool is_shown(const char* frame) noexcept {
  const char owner = field<char>(frame, layout.owner);
  if (owner >= first_hidden_owner) return false;
  const char* code = code_of(frame);
  const char* first = code + layout.bytecode + code_unit * field<int>(code, layout.first_traceable);
  return owner == owned_by_generator || field(frame, frame_instruction) >= first;
}

std::string to_utf8(const char* text) {
  std::string bytes;
  const std::ptrdiff_t length = std::min(python.text_length(text), longest_text);
  for (std::ptrdiff_t index = 0; index < length; ++index) {
    std::uint32_t point = python.character_at(text, index);
    if (point == 0 || (point >= 0xd800 && point < 0xe000)) point = 0xfffd;
    const int trailing = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    bytes += char("\x00\xc0\xe0\xf0"[trailing] | point >> 6 * trailing);
    for (int left = trailing; left--;) bytes += char(0x80 | (point >> 6 * left & 0x3f));
  }
  return bytes;
}

}  // namespace

bool start() noexcept {
  if (layout.version) return started;
  const unsigned long* version;
  char* code_type;
  // The functions read only what never changes, so they need no GIL.
  if (!find_symbol(version, "Py_Version") || !find_symbol(code_type, "PyCode_Type") ||
      !find_symbol(python.thread_state, "PyGILState_GetThisThreadState") ||
      !find_symbol(python.line_at, "PyCode_Addr2Line") ||
      !find_symbol(python.text_length, "PyUnicode_GetLength") ||
      !find_symbol(python.character_at, "PyUnicode_ReadChar"))
    return false;
  for (const Layout& known : layouts) {
    // The size tells apart builds whose objects have a larger head.
    if (known.version != *version >> 16 ||
        known.bytecode != field<std::ptrdiff_t>(code_type, type_basic_size))
      continue;
    layout = known;
    started = hear_of_dead_code(code_type);
  }
  return started;
}

void stop() noexcept {
  started = false;
  // Not for ever: in a fork, a thread that was reading no longer exists.
  for (int attempt = 0; readers && attempt < 1000; ++attempt)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

std::uint64_t fingerprint() noexcept {
  const bool counts = !is_main_thread();
  if (counts) ++readers;
  std::uint64_t hash = mix(0, generation.load());
  for_each_frame([&](const char* frame) {
    hash = mix(hash, field<std::uintptr_t>(frame, frame_instruction));
  });
  if (counts) --readers;
  return hash;
}

Walk::Walk() {
  places_.reserve(deepest);
  ++readers;
  const std::uint64_t seed = mix(0, generation.load());
  for_each_frame([&](const char* frame) {
    if (!is_shown(frame)) return;
    const char *code = code_of(frame), *instruction = field(frame, frame_instruction);
    mark_of(code) = true;
    places_.push_back({mix(seed, std::uintptr_t(instruction)), code, instruction});
  });
}

Walk::~Walk() { --readers; }

Text Walk::describe(const Place& place) const {
  const int line =
      python.line_at(place.code, int(place.instruction - place.code - layout.bytecode));
  return {to_utf8(field(place.code, code_file)), to_utf8(field(place.code, code_name)),
          to_utf8(field(place.code, code_qualified_name)), std::max(line, 0)};
}

bool are_readable() noexcept { return started; }

const char* frame_of(const void* frame_object) noexcept {
  constexpr int object_frame = 24;  // in PyFrameObject, in every release
  return field(static_cast<const char*>(frame_object), object_frame);
}

const char* instruction_of(const char* frame) noexcept { return field(frame, frame_instruction); }

bool any_running(const std::function<bool(const Running&)>& test) noexcept {
  const bool counts = !is_main_thread();
  if (counts) ++readers;
  const char* frame = innermost_frame();
  for (; frame; frame = field(frame, layout.previous)) {
    const bool is_generator = field<char>(frame, layout.owner) == owned_by_generator;
    if (test({frame, instruction_of(frame), is_generator})) break;
  }
  if (counts) --readers;
  return frame != nullptr;
}

}  // namespace rmm_ext::python_frames
