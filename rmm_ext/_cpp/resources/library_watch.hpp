// Notices a library that is started with no Python import, such as UCX under an extension, before
// it can be handed a block that spans pages.
#pragma once

#include <string>

#include "base/units.hpp"

namespace rmm_ext::library_watch {

// `found` is called once, with no lock held, after a file whose name has `part` has been loaded.
// If it returns a message, the allocation that noticed the library fails with that.
void start(const std::string& part, std::string (*found)());

bool has_appeared() noexcept;
void report();

// Finding out takes the loader's lock, so only a block that could span pages pays for it.
inline void* checked(std::size_t bytes, auto allocate, auto deallocate) {
  void* const ptr = allocate();
  const bool may_span = std::uintptr_t(ptr) % (2 * MiB) + bytes > 2 * MiB;
  if (!may_span || !has_appeared()) [[likely]]
    return ptr;
  deallocate(ptr);
  report();
  return allocate();
}

}  // namespace rmm_ext::library_watch
