// NVML. It sees every board, whatever CUDA_VISIBLE_DEVICES says, and does not initialise CUDA.
// No wheel ships nvml.h, so the few structures are declared here as its reference gives them.
#include <strings.h>

#include <cstring>
#include <fstream>

#include "model/machine.hpp"

using namespace simcuda;

namespace nvml {

enum Status { success, invalid_argument = 2, not_supported, not_found = 6, insufficient_size };

using Handle = uintptr_t;  // the board's number, plus one

struct Memory {
  unsigned long long total, free, used;
};
struct Memory2 {
  unsigned version;
  unsigned long long total, reserved, free, used;
};
struct Process {
  unsigned pid;
  unsigned long long bytes;
};
struct Process2 : Process {
  unsigned gpu_instance = ~0u, compute_instance = ~0u;
};
struct Pci {
  char legacy_bus_id[16];
  unsigned domain, bus, device, device_id, subsystem_id;
  char bus_id[32];
};

inline Status give_handle(int board, Handle* handle, Status otherwise) {
  if (board < 0 || board >= Settings{}.devices) return otherwise;
  *handle = board + 1;
  return success;
}

inline Status give_text(const std::string& text, char* out, unsigned length) {
  return unsigned(snprintf(out, length, "%s", text.c_str())) < length ? success : insufficient_size;
}

inline std::vector<Process> processes_on(Handle handle) {
  auto all = published_usage();
  std::lock_guard guard{machine->lock};
  if (machine->ready) all[getpid()] = *machine->usage;
  std::vector<Process> found;
  for (const auto& [pid, usage] : all) {
    const auto& board = usage.boards[handle - 1];
    if (board.has_context) found.push_back({unsigned(pid), board.bytes});
  }
  return found;
}

template <class Entry>
Status list_processes(Handle handle, unsigned* count, Entry* entries) {
  auto found = processes_on(handle);
  if (std::exchange(*count, found.size()) < found.size()) return insufficient_size;
  for (size_t i = 0; i < found.size(); ++i) entries[i] = Entry{found[i]};
  return success;
}

inline Memory memory_of(Handle handle) {
  unsigned long long total = Settings{}.capacity, used = 0;
  for (const auto& process : processes_on(handle)) used = std::min(total, used + process.bytes);
  return {total, total - used, used};
}

extern "C" {

Status nvmlInit() { return success; }
Status nvmlInit_v2() { return success; }
Status nvmlInitWithFlags(unsigned) { return success; }
Status nvmlShutdown() { return success; }
const char* nvmlErrorString(Status status) { return status ? "simulated NVML error" : "Success"; }

Status nvmlSystemGetDriverVersion(char* text, unsigned length) {
  return give_text("0.0 (simulated)", text, length);
}

Status nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = driver_version();
  return success;
}

Status nvmlSystemGetCudaDriverVersion(int* version) {
  return nvmlSystemGetCudaDriverVersion_v2(version);
}

Status nvmlSystemGetProcessName(unsigned pid, char* text, unsigned length) {
  std::string name;
  std::getline(std::ifstream{"/proc/" + std::to_string(pid) + "/cmdline"}, name, '\0');
  return name.empty() ? not_found : give_text(name.substr(0, length - 1), text, length);
}

Status nvmlDeviceGetCount_v2(unsigned* count) {
  *count = Settings{}.devices;
  return success;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  return give_handle(index, handle, invalid_argument);
}

Status nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  return give_handle(board_named(uuid, Settings{}.devices), handle, not_found);
}

Status nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle* handle) {
  unsigned bus = 0;
  sscanf(id, "%*x:%x", &bus);
  return give_handle(bus - board_bus(0), handle, not_found);
}

Status nvmlDeviceGetIndex(Handle handle, unsigned* index) {
  *index = handle - 1;
  return success;
}

Status nvmlDeviceGetUUID(Handle handle, char* text, unsigned length) {
  return give_text(board_uuid_text(handle - 1), text, length);
}

Status nvmlDeviceGetName(Handle, char* text, unsigned length) {
  return give_text(device_name, text, length);
}

Status nvmlDeviceGetPciInfo_v3(Handle handle, Pci* pci) {
  *pci = {};
  pci->bus = board_bus(handle - 1) & 0xff;
  snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", pci->bus);
  snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
  return success;
}

Status nvmlDeviceGetCudaComputeCapability(Handle, int* major, int* minor) {
  *major = Settings{}.capability / 10;
  *minor = Settings{}.capability % 10;
  return success;
}

Status nvmlDeviceGetMemoryInfo(Handle handle, Memory* memory) {
  *memory = memory_of(handle);
  return success;
}

Status nvmlDeviceGetMemoryInfo_v2(Handle handle, Memory2* memory) {
  auto [total, free, used] = memory_of(handle);
  *memory = {memory->version, total, 0, free, used};
  return success;
}

Status nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned* count, Process* entries) {
  return list_processes(handle, count, entries);
}

Status nvmlDeviceGetComputeRunningProcesses_v2(Handle handle, unsigned* count, Process2* entries) {
  return list_processes(handle, count, entries);
}

Status nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, Process2* entries) {
  return list_processes(handle, count, entries);
}

Status nvmlDeviceGetNvLinkState() { return not_supported; }
Status nvmlDeviceGetNvLinkRemoteDeviceType() { return not_supported; }
Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return not_supported; }
Status nvmlDeviceGetFieldValues() { return not_supported; }
Status nvmlDeviceGetGpuFabricInfoV() { return not_supported; }
Status nvmlDeviceGetBAR1MemoryInfo() { return not_supported; }
Status nvmlDeviceGetMigMode() { return not_supported; }
Status nvmlDeviceGetUtilizationRates() { return not_supported; }

}  // extern "C"
}  // namespace nvml
