// torch fills some caches at their first use, and then uses them for the whole program. In a region
// they would be paused under the rest of the program, so they are kept out:
//
//   cuBLAS's and cuBLASLt's workspaces    one for each stream
//   a generator's seed and offset         shared by all graphs, in releases that make them at
//                                         a capture's start
//   autocast's casts of weights           until the outermost autocast ends
//   cuDNN's dropout state                 shared by all RNNs
//
// Most can be told from a tensor only by the exported function that asks for them. Walking the
// stack takes microseconds, so a cheap test comes first. A function that a release lacks is
// skipped.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <span>

#include "../allocation.hpp"
#include "op_observer.hpp"

// Its header includes every operator's, which would take longer to compile than all the rest.
namespace at::autocast {
TORCH_API bool is_autocast_cache_enabled();
}

namespace rmm_ext::adaptor {

struct Code {
  size_t start = 0, bytes = 0;

  bool contains(const void* address) const { return address_of(address) - start < bytes; }
};

struct CacheMakers {
  std::vector<Code> workspaces, seeds, casts;
  Code libtorch_cuda;
};

inline std::atomic<bool> any_region_open{false};
inline thread_local int caches_being_filled = 0;

inline std::vector<Code> find_functions(const char* file,
                                        std::initializer_list<const char*> names) {
  std::vector<Code> found;
  void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
  for (const char* name : names) {
    void* function = library ? dlsym(library, name) : nullptr;
    Dl_info place;
    void* symbol = nullptr;
    if (function && dladdr1(function, &place, &symbol, RTLD_DL_SYMENT) && symbol)
      found.push_back({address_of(function), static_cast<const ElfW(Sym)*>(symbol)->st_size});
  }
  return found;
}

// From the first to the last byte of the library that holds the address.
inline Code library_around(size_t address) {
  Code code{address, 0};
  const auto visit = [](dl_phdr_info* library, size_t, void* result) {
    size_t end = 0;
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum))
      if (segment.p_type == PT_LOAD) end = std::max<size_t>(end, segment.p_vaddr + segment.p_memsz);
    Code& code = *static_cast<Code*>(result);
    if (code.start - library->dlpi_addr >= end) return 0;
    code = {library->dlpi_addr, end};
    return 1;
  };
  dl_iterate_phdr(visit, &code);
  return code;
}

inline void find_cache_makers() {
  CacheMakers& makers = immortal<CacheMakers>();
  makers.workspaces = find_functions("libtorch_cuda.so", {"_ZN2at4cuda24getCurrentCUDABlasHandleEv",
                                                          "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
                                                          "_ZN2at4cuda22getCUDABlasLtWorkspaceEv"});
  makers.seeds =
      find_functions("libtorch_cuda.so",
                     {"_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode",
                      "_ZN2at4cuda9CUDAGraph24register_generator_stateERKNS_9GeneratorE"});
  makers.casts = find_functions(
      "libtorch_cpu.so",
      {"_ZN2at8autocast11cached_castEN3c1010ScalarTypeERKNS_6TensorENS1_10DeviceTypeE"});
  if (!makers.workspaces.empty()) makers.libtorch_cuda = library_around(makers.workspaces[0].start);
}

[[gnu::noinline]] inline bool is_called_by(const std::vector<Code>& functions) {
  void* callers[24];
  return std::any_of(callers, callers + backtrace(callers, std::size(callers)), [&](void* caller) {
    return std::ranges::any_of(functions, [&](const Code& code) { return code.contains(caller); });
  });
}

[[gnu::noinline]] inline void* allocate_beside_regions(size_t bytes, DeviceIndex device,
                                                       const void* caller) {
  const CacheMakers& makers = immortal<CacheMakers>();
  // A tensor's storage is asked for by c10 or libtorch_cpu, so few requests have that caller.
  const bool is_cache =
      caches_being_filled ||
      (makers.libtorch_cuda.contains(caller) && is_called_by(makers.workspaces)) ||
      (bytes == sizeof(int64_t) && is_called_by(makers.seeds));
  void* ptr = nullptr;
  const auto allocate = [&] { ptr = allocate_block(bytes, device, current_stream(device)); };
  if (is_cache) {
    rmm_ext_outside_regions(allocate);
  } else {
    allocate();
  }
  return ptr;
}

// The other casts of autocast are temporaries. A cast that is captured is the graph's own.
inline bool is_cached_cast(const at::RecordFunction& op) {
  if (op.inputs().empty() || !op.inputs()[0].isTensor()) return false;
  const at::Tensor& weight = op.inputs()[0].toTensor();
  return weight.is_cuda() && weight.scalar_type() == at::kFloat && weight.requires_grad() &&
         weight.is_leaf() && !weight.is_view() && at::autocast::is_autocast_cache_enabled() &&
         is_called_by(immortal<CacheMakers>().casts) &&
         !is_capturing(current_stream(weight.device().index()));
}

struct FillingCache : at::ObserverContext {
  FillingCache() { ++caches_being_filled; }
  ~FillingCache() override { --caches_being_filled; }
};

inline std::unique_ptr<at::ObserverContext> note_cache(const at::RecordFunction& op) {
  const std::string_view name = op.name();
  if (name == "aten::_cudnn_init_dropout_state" || (name == "aten::to" && is_cached_cast(op)))
    return std::make_unique<FillingCache>();
  return nullptr;
}

inline void watch_for_caches(bool any_open) noexcept {
  any_region_open = any_open;
  observe_operators<note_cache>(any_open);
}

}  // namespace rmm_ext::adaptor
