// What each process holds on each board, published in the folder SIMCUDA_MACHINE for NVML.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "model/settings.hpp"

namespace simcuda {

struct Usage {
  struct {
    bool has_context;
    size_t bytes;
  } boards[max_devices];
};

// Never freed: CUDA is called until the process ends.
inline Usage* publish_usage() {
  const char* folder = getenv("SIMCUDA_MACHINE");
  if (!folder) return new Usage{};
  std::string path = std::string{folder} + "/" + std::to_string(getpid()) + ".usage";
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  void* shared = MAP_FAILED;
  if (file >= 0 && ftruncate(file, sizeof(Usage)) == 0) {
    shared = mmap(nullptr, sizeof(Usage), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (file >= 0) close(file);
  return shared == MAP_FAILED ? new Usage{} : static_cast<Usage*>(shared);
}

inline std::map<pid_t, Usage> published_usage() {
  std::map<pid_t, Usage> processes;
  const char* folder = getenv("SIMCUDA_MACHINE");
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator{folder ? folder : "", missing}) {
    pid_t pid = atoi(entry.path().stem().c_str());
    if (entry.path().extension() != ".usage" || kill(pid, 0) != 0) continue;
    Usage usage;
    int file = open(entry.path().c_str(), O_RDONLY | O_CLOEXEC);
    if (read(file, &usage, sizeof usage) == sizeof usage) processes[pid] = usage;
    close(file);
  }
  return processes;
}

}  // namespace simcuda
