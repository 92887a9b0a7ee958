#include "pools/regions/region_scope.hpp"

#include <pthread.h>

#include <map>
#include <mutex>
#include <utility>

#include "profile/sampling/python_frames.hpp"

namespace rmm_ext {
namespace {

constexpr int code_unit_bytes = 2;

struct OpenScopes {
  // Each scope is here once for each of its holders. The key ends with its serial.
  using Index = std::map<std::pair<std::uintptr_t, std::uint64_t>, std::shared_ptr<RegionScope>>;

  std::mutex mutex;
  Index index;
  std::uint64_t last_serial = 0;
  const Region* by_default = nullptr;  // counts as an open scope
  void (*listener)(bool) noexcept = nullptr;
};
auto& open_scopes = *new OpenScopes;  // requests come until the very end

// A forked child still leaves the scopes that it was forked in.
[[maybe_unused]] const int scopes_survive_forks =
    pthread_atfork([] { open_scopes.mutex.lock(); }, [] { open_scopes.mutex.unlock(); },
                   [] { open_scopes.mutex.unlock(); });

std::atomic<const RegionScope::Carrier*> region_carrier;

const Region* carried_region() noexcept {
  const RegionScope::Carrier* carrier = region_carrier.load();
  return carrier ? static_cast<const Region*>(carrier->get()) : nullptr;
}

// Unlike a thread's id, it is never reused. It is odd, so no frame has it for an address.
std::uintptr_t thread_number() noexcept {
  static std::atomic<std::uintptr_t> next{1};
  static thread_local const std::uintptr_t number = next.fetch_add(2);
  return number;
}

}  // namespace

std::atomic<int> RegionScope::open_count_{0};

bool RegionScope::is_held_by(Key key, const char* instruction) const noexcept {
  for (const Frame& frame : frames_) {
    if (Key(python_frames::frame_of(frame.object)) != frame.key) continue;  // returned
    if (frame.key != key) return false;
    if (frame.statement.empty()) return true;
    const std::size_t offset = (instruction - frame.first_instruction) / code_unit_bytes;
    return offset < frame.statement.size() && frame.statement[offset];
  }
  return key == thread_;
}

// The newer of `found` and the scopes that `key` holds.
const RegionScope* RegionScope::newest(const RegionScope* found, Key key, const char* instruction) {
  const OpenScopes::Index& index = open_scopes.index;
  for (auto at = std::reverse_iterator(index.lower_bound({key + 1, 0}));
       at != index.rend() && at->first.first == key; ++at) {
    const RegionScope& scope = *at->second;
    if (found && found->serial_ > scope.serial_) break;
    if (scope.is_held_by(key, instruction)) return &scope;
  }
  return found;
}

// The newest scope is the innermost, except that a generator's lie within those of its caller.
[[gnu::noinline]] const Region* RegionScope::find_current() noexcept {
  const std::lock_guard guard(open_scopes.mutex);
  const RegionScope* const of_thread = newest(nullptr, thread_number(), nullptr);
  if (of_thread && !of_thread->region_) return nullptr;
  const RegionScope* found = nullptr;
  const bool is_in_generator = !open_scopes.index.empty() &&
                               python_frames::any_running([&](const python_frames::Running& frame) {
                                 found = newest(found, Key(frame.address), frame.instruction);
                                 return found && frame.is_generator;
                               });
  if (!is_in_generator) found = newest(found, thread_number(), nullptr);
  if (found) return found->region_;
  const Region* const carried = carried_region();
  return carried ? carried : open_scopes.by_default;
}

bool RegionScope::applies_here() const noexcept {
  return is_held_by(thread_number(), nullptr) ||
         python_frames::any_running([&](const python_frames::Running& frame) {
           return is_held_by(Key(frame.address), frame.instruction);
         });
}

std::shared_ptr<RegionScope> RegionScope::enter(const Region* region,
                                                const std::vector<Holder>& holders) {
  const auto scope = std::make_shared<RegionScope>();
  scope->region_ = region;
  scope->thread_ = thread_number();
  for (const auto& [object, offset, statement] : holders) {
    if (!python_frames::are_readable()) break;
    const char* const frame = python_frames::frame_of(object);
    const char* const first = python_frames::instruction_of(frame) - code_unit_bytes * offset;
    scope->frames_.push_back({object, Key(frame), first, statement});
    if (!statement.empty()) scope->thread_ = 0;
  }

  const std::lock_guard guard(open_scopes.mutex);
  const std::uint64_t serial = ++open_scopes.last_serial;
  OpenScopes::Index entries;  // so that a failure adds none
  for (const Frame& frame : scope->frames_) entries[{frame.key, serial}] = scope;
  if (scope->thread_) entries[{scope->thread_, serial}] = scope;
  scope->serial_ = serial;
  open_scopes.index.merge(entries);
  if (++open_count_ == 1 && open_scopes.listener) open_scopes.listener(true);
  return scope;
}

void RegionScope::leave() noexcept {
  const std::lock_guard guard(open_scopes.mutex);
  const std::uint64_t serial = std::exchange(serial_, 0);
  if (!serial) return;
  for (const Frame& frame : frames_) open_scopes.index.erase({frame.key, serial});
  open_scopes.index.erase({thread_, serial});
  if (--open_count_ == 0 && open_scopes.listener) open_scopes.listener(false);
}

void RegionScope::set_default(const Region& region) {
  const std::lock_guard guard(open_scopes.mutex);
  if (std::exchange(open_scopes.by_default, &region)) return;
  if (++open_count_ == 1 && open_scopes.listener) open_scopes.listener(true);
}

void RegionScope::use_carrier(const Carrier& carrier) { region_carrier = &carrier; }

const Region* RegionScope::carry(const Region* region) {
  const Carrier* carrier = region_carrier.load();
  const Region* const before = carried_region();
  // A region lasts for ever, so the pointer owns nothing.
  if (carrier && region != before)
    carrier->set({std::shared_ptr<void>(), const_cast<Region*>(region)});
  return before;
}

void RegionScope::set_listener(void (*listener)(bool) noexcept) {
  const std::lock_guard guard(open_scopes.mutex);
  open_scopes.listener = listener;
  listener(any_open());
}

}  // namespace rmm_ext
