#pragma once

#include "device/region.hpp"
#include "streams/captures.hpp"

namespace rmm_ext {

enum class Client : std::uint8_t { other, torch };

// All that the core knows of who wants memory, and for what.
struct Request {
  std::size_t bytes;
  CUstream stream;
  Client client;
  PoolId destination{};
  const Region* region = nullptr;
  bool overflows = false;   // all else has failed
  bool is_segment = false;  // a private pool will cut its blocks from this
};

}  // namespace rmm_ext
