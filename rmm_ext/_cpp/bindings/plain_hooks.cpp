// For the setters of torch's own pluggable allocator, which stands in when the adaptor cannot be
// built. Torch casts addresses to these signatures unchecked, standard library types included.
// It does the same with the functions of api.h that _adaptor/fallback.py names.
#include <cxxabi.h>

#include <typeinfo>

#include "base/units.hpp"
#include "bindings/api.h"
#include "driver/context.hpp"

namespace rmm_ext {
namespace {

struct SourceLocation {  // as in c10
  const char *function, *file;
  std::uint32_t line;
};

struct {
  void* (*allocate)(std::size_t bytes, int device, CUstream stream);
  void (*construct_error)(void* error, SourceLocation where, std::string message);
  std::type_info* out_of_memory;
} plain_torch;

// c10::OutOfMemoryError adds nothing to c10::Error, and a catch goes by the type that is thrown.
[[noreturn]] void throw_as_torch(std::string message) {
  constexpr std::size_t ample_bytes = 1024;  // a c10::Error has under 200
  void* error = abi::__cxa_allocate_exception(ample_bytes);
  plain_torch.construct_error(error, {__func__, __FILE__, __LINE__}, std::move(message));
  abi::__cxa_throw(error, plain_torch.out_of_memory,
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

// Tools parse these sentences, so they keep the shape of PyTorch's.
std::string torch_sentences(std::size_t bytes, int device) {
  const DriverScope scope(device);
  return "CUDA out of memory. Tried to allocate " + format_bytes(bytes) + ". GPU " +
         std::to_string(device) + " has a total capacity of " + format_bytes(total_memory(device)) +
         " of which " + format_bytes(free_memory(device)) + " is free.\n";
}

}  // namespace
}  // namespace rmm_ext

extern "C" {

// The core links no torch, so _compat/pytorch/out_of_memory.py looks up the last two.
void rmm_ext_plain_connect(void* allocate, void* construct_error, std::type_info* out_of_memory) {
  auto& torch = rmm_ext::plain_torch;
  torch.allocate = reinterpret_cast<decltype(torch.allocate)>(allocate);
  torch.construct_error = reinterpret_cast<decltype(torch.construct_error)>(construct_error);
  torch.out_of_memory = out_of_memory;
}

void* rmm_ext_plain_allocate(std::size_t bytes, int device, CUstream stream) try {
  return rmm_ext::plain_torch.allocate(bytes, device, stream);
} catch (const std::bad_alloc& error) {
  const auto advice = rmm_ext_advise(device, bytes, error.what());
  rmm_ext::throw_as_torch(rmm_ext::torch_sentences(bytes, device) + advice.data());
}

void rmm_ext_plain_record_stream(void* ptr, CUstream stream) {
  rmm_ext_record_stream(ptr, stream, RMM_EXT_ANY_DEVICE);
}

void rmm_ext_plain_memory_fraction(double fraction, int device) {
  const auto share = std::size_t(fraction * double(rmm_ext::total_memory(device)));
  rmm_ext_set_limit(device, fraction < 1 ? share : rmm_ext::unlimited);
}

void rmm_ext_plain_begin_pool(int device, rmm_ext_pool_id pool, rmm_ext_stream_filter accepts) {
  rmm_ext_begin_route(device, pool, std::move(accepts), /*captures=*/true);
}

}  // extern "C"
