// The records of a trace. docs/trace-format.md is the specification.
#pragma once

#include <bit>
#include <cstdint>
#include <memory>

#include "device/region.hpp"
#include "profile/sampling/stack.hpp"

namespace rmm_ext::trace {

struct [[gnu::packed]] Record {
  enum class Kind : std::uint8_t { allocate = 1, free, out_of_memory, held, live, step };

  std::uint64_t time_ns;
  std::uint64_t address;
  std::uint64_t bytes;
  std::uint64_t stream;
  std::uint16_t device;
  Kind kind;
  std::uint8_t is_torch;
  std::uint32_t origin = 0;  // each file numbers its own
  float weight = 0;
};

struct Origin {
  std::shared_ptr<const Stack> stack;
  const Region* region = nullptr;

  bool operator==(const Origin&) const = default;
};

struct Mark {
  std::uint64_t allocation, time_ns, torch_bytes, other_bytes, held_bytes, blocks;

  std::uint64_t live_bytes() const { return torch_bytes + other_bytes; }
};

struct Stretch {
  std::uint64_t device, start, end;
  Mark low, high;
};

static_assert(sizeof(Record) == 44 && sizeof(Stretch) == 120);
static_assert(std::endian::native == std::endian::little);

}  // namespace rmm_ext::trace
