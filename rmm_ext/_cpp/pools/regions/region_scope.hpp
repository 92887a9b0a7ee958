#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "device/region.hpp"

namespace rmm_ext {

// One entry into a region. It applies to the code that runs under its holder: a Python frame, on
// whichever thread that runs, or else the thread that entered. Scopes may be left in any order and
// from any thread.
class RegionScope {
 public:
  struct Holder {
    const void* frame_object;  // which the caller keeps alive until `leave`
    int offset;                // of the instruction that it is at, in code units
    // For a `with` statement: a byte for each code unit, nonzero within the statement.
    std::string_view statement;
  };

  // Keeps a value in state that a thread hands to the threads that work for it.
  struct Carrier {
    void* (*get)() noexcept;
    void (*set)(std::shared_ptr<void> value);
  };

  // The first of `holders` that has not returned holds the scope. After the last comes the thread,
  // unless that one has a statement. A null region steps out of all others.
  static std::shared_ptr<RegionScope> enter(const Region* region,
                                            const std::vector<Holder>& holders = {});
  void leave() noexcept;
  bool applies_here() const noexcept;

  static bool any_open() noexcept { return open_count_.load(std::memory_order_relaxed); }
  static const Region* current() noexcept {
    if (!any_open()) [[likely]]
      return nullptr;
    return find_current();
  }

  // From now on, what no scope applies to belongs to this region, on every thread.
  static void set_default(const Region& region);

  static void use_carrier(const Carrier& carrier);  // which must last for ever
  // Gives the region to the threads that work for this one. Returns the one that they had.
  static const Region* carry(const Region* region);

  // It is told when the first scope opens and when the last one closes.
  static void set_listener(void (*listener)(bool any_open) noexcept);

 private:
  using Key = std::uintptr_t;  // a frame's address, or a thread's number

  struct Frame {
    const void* object;
    Key key;
    const char* first_instruction;
    std::string_view statement;
  };

  static const Region* find_current() noexcept;
  static const RegionScope* newest(const RegionScope* found, Key key, const char* instruction);
  bool is_held_by(Key key, const char* instruction) const noexcept;

  static std::atomic<int> open_count_;  // of all threads

  const Region* region_ = nullptr;
  std::uint64_t serial_ = 0;  // zero once it is left
  std::vector<Frame> frames_;
  Key thread_ = 0;
};

}  // namespace rmm_ext
