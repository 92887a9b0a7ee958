#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <string>

namespace rmm_ext {

inline constexpr std::size_t MiB = std::size_t{1} << 20;
inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();
inline constexpr std::size_t block_alignment = 512;  // what PyTorch expects
// Beyond any device, and far enough from overflow for every sum that we take.
inline constexpr std::size_t largest_request = std::size_t{1} << 46;

constexpr std::size_t round_down(std::size_t bytes, std::size_t unit) {
  return bytes / unit * unit;
}
constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return round_down(bytes + unit - 1, unit);
}
constexpr std::size_t excess(std::size_t bytes, std::size_t over) {
  return bytes > over ? bytes - over : 0;
}

// As PyTorch divides its statistics.
enum Size : std::uint8_t { small, large };
constexpr Size size_of(std::size_t bytes) { return bytes <= MiB ? small : large; }

// From this size on, PyTorch gives a block a segment that no other block shares.
inline constexpr std::size_t own_segment_bytes = 10 * MiB;

struct Range {
  std::uintptr_t address;
  std::size_t bytes;

  std::uintptr_t end() const noexcept { return address + bytes; }
  void* pointer() const noexcept { return reinterpret_cast<void*>(address); }
};

inline std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " bytes";
  double value = double(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; value /= 1024) ++prefix;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", value, *prefix);
  return text;
}

}  // namespace rmm_ext
