// The adaptor's only translation unit: torch's headers take seconds to read, so they are read once.
// torch's own pybind11 hands the allocator over as an object that torch's functions accept.
#include <pybind11/pybind11.h>

#include "allocator.hpp"
#include "regions/autograd.hpp"
#include "regions/paused_tensors.hpp"
#include "regions/regions.hpp"
#include "streams.hpp"

namespace rmm_ext::adaptor {

// torch reads its settings on first use, and asserts that a backend named there is the one in use.
// So such settings are read before the swap. Others wait, as a script may still change them.
static void read_backend_setting() {
  for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"})
    if (c10::utils::get_env(name).value_or("").find("backend") != std::string::npos)
      caching::CUDAAllocatorConfig::instance();
}

static std::shared_ptr<CUDAAllocator> connect(uintptr_t allocate, uintptr_t deallocate) {
  read_backend_setting();
  name_autograd_nodes();
  declare_new_streams();
  rmm_ext_on_shortage(run_free_memory_callbacks);
  carry_regions();
  find_cache_makers();
  rmm_ext_watch_regions(watch_for_caches, watch_for_paused_tensors);
  // Asked before the swap, after which torch 2.16 no longer knows it.
  if (caching::get() != &immortal<Allocator>()) sharing().set_displaced(caching::get());
  hooks.allocate = reinterpret_cast<decltype(hooks.allocate)>(allocate);
  hooks.deallocate = reinterpret_cast<decltype(hooks.deallocate)>(deallocate);
  return {&immortal<Allocator>(), [](CUDAAllocator*) {}};
}

}  // namespace rmm_ext::adaptor

PYBIND11_MODULE(rmm_ext_adaptor, module) { module.def("connect", &rmm_ext::adaptor::connect); }
