#include "resources/foreign_resource.hpp"

#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/managed_memory_resource.hpp>

namespace rmm_ext {
namespace {

bool may_call_python(const AnyResource& resource) {
  return !cuda::mr::resource_cast<rmm::mr::cuda_memory_resource>(&resource) &&
         !cuda::mr::resource_cast<rmm::mr::managed_memory_resource>(&resource);
}

// The device's context must be current.
CUstream stream_outside_captures(int device) {
  static std::mutex lock;
  static CUstream streams[max_devices];
  std::lock_guard guard(lock);
  if (!streams[device])
    driver().stream_create.checked(device, &streams[device], unsigned{CU_STREAM_NON_BLOCKING});
  return streams[device];
}

}  // namespace

struct ForeignResource::Piece : ForeignBlock {
  ~Piece() override {
    if (!base || phase == Phase::process_ending) return;
    try {
      DriverScope scope(from->device_);
      from->resource_.deallocate(cuda::stream_ref{stream}, base, bytes,
                                 rmm::CUDA_ALLOCATION_ALIGNMENT);
    } catch (const std::exception& error) {
      warn(error, "The block stays allocated.");
    }
  }

  std::shared_ptr<ForeignResource> from;
  void* base = nullptr;  // `ptr` may lie past it
  std::size_t bytes = 0;
};

PythonReferences python_hooks{};

std::shared_ptr<ForeignResource> ForeignResource::keep(int device, const AnyResource& resource,
                                                       const std::function<bool()>& is_installed) {
  std::shared_ptr<ForeignResource> kept(new ForeignResource(device, resource));
  bool replaced = false;
  if (python_hooks.retain && phase == Phase::running && may_call_python(resource))
    kept->python_object_ = python_hooks.retain(device, [&] { replaced = !is_installed(); });
  return replaced ? nullptr : kept;
}

ForeignResource::~ForeignResource() {
  try {
    if (phase == Phase::process_ending) {
      new AnyResource(std::move(resource_));  // left to the system
      return;
    }
    ScopedContext context(device_);  // or freeing its memory could open one on GPU 0
    resource_.reset();
  } catch (const std::exception& error) {
    warn(error, "A replaced resource is destroyed without its device being current.");
  }
  if (python_object_ && phase == Phase::running) python_hooks.release(python_object_, device_);
}

std::unique_ptr<ForeignBlock> ForeignResource::allocate(const Request& request) {
  DriverScope scope(device_);
  const ScopeExit restore{
      [before = std::exchange(outer_request, &request)] { outer_request = before; }};
  if (is_default_stream(request.stream) ||
      !Device::of(device_).streams.is_capturing(request.stream))
    return allocate_aligned(request.bytes, request.stream);
  return allocate_beside_capture(request.bytes);
}

// RMM promises only 256 bytes of alignment. Most resources give more, so ask plainly first.
std::unique_ptr<ForeignBlock> ForeignResource::allocate_aligned(std::size_t bytes,
                                                                CUstream stream) {
  for (bool padded = false;; padded = true, bytes += block_alignment) {
    auto piece = std::make_unique<Piece>();
    piece->from = shared_from_this();
    piece->stream = stream;
    piece->bytes = bytes;
    piece->base =
        resource_.allocate(cuda::stream_ref{stream}, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
    if (!piece->base)
      throw OutOfMemory("The RMM resource of GPU " + std::to_string(device_) +
                        " gave a null pointer for " + format_bytes(bytes) + ".");
    piece->ptr = reinterpret_cast<void*>(round_up(std::uintptr_t(piece->base), block_alignment));
    if (piece->ptr == piece->base || padded) return piece;
  }
}

// Resources record events and make allocation nodes on the stream that they are given, which
// must not end up in the graph.
std::unique_ptr<ForeignBlock> ForeignResource::allocate_beside_capture(std::size_t bytes) {
  Device& device = Device::of(device_);
  const Route nowhere({}, [](CUstream) { return false; });
  Device::Guard guard(device);
  device.captures.open(nowhere);  // our pool may be underneath
  const ScopeExit close{[&] { device.captures.close(nowhere); }};
  return guard.unlocked([&] {
    auto block = allocate_aligned(bytes, stream_outside_captures(device_));
    driver().stream_synchronize.checked(device_, block->stream);
    return block;
  });
}

}  // namespace rmm_ext
