// The simulated machine's hardware, as the environment describes it.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace simcuda {

constexpr int max_devices = 64;
constexpr size_t granularity = 2 << 20;
constexpr char device_name[] = "Simulated GPU";

inline long whole_number(const char* name, const char* text) {
  char* end = nullptr;
  long value = strtol(text, &end, 10);
  if (end == text || *end || value < 0) {
    fprintf(stderr, "simcuda: %s must be a whole number, not '%s'\n", name, text);
    abort();
  }
  return value;
}

inline double factor_setting(const char* name) {
  const char* text = getenv(name);
  char* end = nullptr;
  double value = text ? strtod(text, &end) : 1;
  if (text && (end == text || *end || !(value > 0 && value < 1e6))) {
    fprintf(stderr, "simcuda: %s must be a number above 0, such as 8 or 0.25, not '%s'\n", name,
            text);
    abort();
  }
  return value;
}

inline long setting(const char* name, long fallback) {
  const char* text = getenv(name);
  return text ? whole_number(name, text) : fallback;
}

// In lower case and without spaces; empty if it is not set.
inline std::string text_setting(const char* name) {
  const char* given = getenv(name);
  std::string text;
  for (char letter : std::string{given ? given : ""}) {
    if (!isspace(letter)) text += char(tolower(letter));
  }
  return text;
}

inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream{text};
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// Whether cuMemSetAccess and cuMemUnmap wait for the whole GPU, which is not known of real ones.
enum class Timing { off, blocking, overlapping };

inline Timing timing_setting() {
  std::string text = text_setting("SIMCUDA_CLOCK");
  if (text.empty() || text == "0") return Timing::off;
  if (text == "blocking") return Timing::blocking;
  if (text == "overlapping") return Timing::overlapping;
  fprintf(stderr, "simcuda: SIMCUDA_CLOCK must be blocking or overlapping, not '%s'\n",
          text.c_str());
  abort();
}

// Without an IMEX channel, a device advertises fabric handles and then refuses them.
enum class Fabric { absent, present, refused };

inline Fabric fabric_setting() {
  std::string text = text_setting("SIMCUDA_FABRIC");
  if (text.empty() || text == "0") return Fabric::absent;
  if (text == "1") return Fabric::present;
  if (text == "refused") return Fabric::refused;
  fprintf(stderr, "simcuda: SIMCUDA_FABRIC must be 0, 1 or refused, not '%s'\n", text.c_str());
  abort();
}

inline std::set<long> numbers_setting(const char* name) {
  std::set<long> numbers;
  for (const auto& part : split(text_setting(name), ',')) {
    numbers.insert(whole_number(name, part.c_str()));
  }
  return numbers;
}

struct Settings {
  int devices = std::min<long>(setting("SIMCUDA_DEVICES", 8), max_devices);
  size_t capacity = size_t(setting("SIMCUDA_MIB", setting("SIMCUDA_GIB", 80) << 10)) << 20;
  int capability = setting("SIMCUDA_CAPABILITY", 80);  // 86 is compute capability 8.6
  int multiprocessors = setting("SIMCUDA_MULTIPROCESSORS", 108);
  bool copies = setting("SIMCUDA_COPIES", 1);
  bool lazy = setting("SIMCUDA_LAZY", 0);
  bool peer_access = setting("SIMCUDA_PEER_ACCESS", 1);
  bool virtual_memory = setting("SIMCUDA_VIRTUAL_MEMORY", 1);
  bool refuse_rdma = setting("SIMCUDA_REFUSE_RDMA", 0);
  bool exportable = setting("SIMCUDA_EXPORTABLE", 1);
  Fabric fabric = fabric_setting();
  int numa_nodes = setting("SIMCUDA_NUMA_NODES", 0);
  std::set<long> refusing_nodes = numbers_setting("SIMCUDA_REFUSING_NODES");
  bool host_pages = setting("SIMCUDA_HOST_PAGES", 1);
  size_t host_capacity = size_t(setting("SIMCUDA_HOST_MIB", 1 << 20)) << 20;
  bool wsl = setting("SIMCUDA_WSL", 0);
  bool integrated = setting("SIMCUDA_INTEGRATED", 0);
  bool compute = setting("SIMCUDA_COMPUTE", 0);
  bool races = setting("SIMCUDA_RACES", compute);
  double price_factor = factor_setting("SIMCUDA_PRICE_FACTOR");
  size_t most_mappings = setting("SIMCUDA_MAPPINGS", 1 << 19);
  Timing clock = timing_setting();
  // Whether work counts as unfinished until the host has seen it finish.
  bool tracks_work = lazy || races || clock != Timing::off;
};

inline int driver_version() { return setting("SIMCUDA_DRIVER_VERSION", CUDA_VERSION); }

inline bool has_context_events() {
  return setting("SIMCUDA_CONTEXT_EVENTS", 1) && driver_version() >= 12050;
}

// A "board" is a physical GPU, numbered as NVML does; CUDA_VISIBLE_DEVICES makes devices of them.
inline CUuuid board_uuid(int board) {
  CUuuid uuid;
  for (int i = 0; i < 16; ++i) uuid.bytes[i] = char((board + 1) * (1 + 36 * i));
  return uuid;
}

inline std::string board_uuid_text(int board) {
  std::string text = "GPU";
  CUuuid uuid = board_uuid(board);
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    char digits[3];
    snprintf(digits, sizeof digits, "%02x", uuid.bytes[i] & 0xff);
    text += digits;
  }
  return text;
}

inline int board_bus(int board) { return board + 1; }

// The board that an index or a unique prefix of a UUID names, or -1.
inline int board_named(const std::string& name, int boards) {
  if (!name.starts_with("GPU-")) {
    char* end = nullptr;
    long index = strtol(name.c_str(), &end, 10);
    return end != name.c_str() && index >= 0 && index < boards ? index : -1;
  }
  int found = -1;
  for (int board = 0; board < boards; ++board) {
    if (!board_uuid_text(board).starts_with(name)) continue;
    if (found >= 0) return -1;
    found = board;
  }
  return found;
}

inline std::vector<int> visible_boards(int boards) {
  std::vector<int> visible;
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  for (int board = 0; !list && board < boards; ++board) visible.push_back(board);
  for (const auto& name : split(list ? list : "", ',')) {
    int board = board_named(name, boards);
    if (board < 0) break;  // an invalid entry hides itself and all after it
    visible.push_back(board);
  }
  return visible;
}

}  // namespace simcuda
