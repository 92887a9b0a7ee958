#pragma once

#include "resources/resources.hpp"

namespace rmm_ext {

// RMM's callback resources borrow their Python functions, so a copy of the C++ resource is not
// enough to keep one working. The resource module supplies these.
struct PythonReferences {
  // The device's Python resource. Takes the GIL, and calls `with_gil` while it has it.
  void* (*retain)(int device, const std::function<void()>& with_gil);
  void (*release)(void* kept, int device);  // must not wait for the GIL
};
extern PythonReferences python_hooks;

// Any resource other than our pool, as PyTorch needs it. It may call Python, so no lock of ours
// is held while it is made, used or destroyed.
class ForeignResource : public std::enable_shared_from_this<ForeignResource> {
 public:
  // Null if the resource was replaced while we waited for the GIL: its functions may be gone.
  static std::shared_ptr<ForeignResource> keep(int device, const AnyResource& resource,
                                               const std::function<bool()>& is_installed);
  ~ForeignResource();

  bool is(const AnyResource& other) const { return resource_ == other; }

  std::unique_ptr<ForeignBlock> allocate(const Request& request);  // aligned to 512

 private:
  struct Piece;

  ForeignResource(int device, AnyResource resource)
      : device_(device), resource_(std::move(resource)) {}

  std::unique_ptr<ForeignBlock> allocate_aligned(std::size_t bytes, CUstream stream);
  std::unique_ptr<ForeignBlock> allocate_beside_capture(std::size_t bytes);

  int device_;
  AnyResource resource_;
  void* python_object_ = nullptr;
};

}  // namespace rmm_ext
