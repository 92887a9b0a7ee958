// Keeps the region of a backward pass in torch's thread-local state, which autograd hands to its
// threads. ThreadLocalDebugInfo travels too, but it is a stack that the profiler must find itself
// on top of.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>

#include "../core.hpp"

namespace rmm_ext::adaptor {

// It holds no Python object, so it needs no GIL.
struct Carried : c10::SafePyObject {
  explicit Carried(std::shared_ptr<void> value)
      : SafePyObject(nullptr, nullptr), value(std::move(value)) {}

  const std::shared_ptr<void> value;
};

inline void carry_regions() {
  using Objects = at::impl::ThreadLocalPythonObjects;
  static const std::string& key = *new std::string("rmm_ext.region");
  rmm_ext_carry_regions(
      []() noexcept -> void* {
        if (!Objects::contains(key)) return nullptr;
        return static_cast<const Carried&>(*Objects::get(key)).value.get();
      },
      [](std::shared_ptr<void> value) {
        Objects::set(key, std::make_shared<Carried>(std::move(value)));
      });
}

}  // namespace rmm_ext::adaptor
