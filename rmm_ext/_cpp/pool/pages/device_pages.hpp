#pragma once

#include <memory>
#include <optional>

#include "driver/context.hpp"
#include "pool/pages/page_source.hpp"

namespace rmm_ext {

struct HostPageKind {
  bool exportable;
};

// The GPU's own memory and, given a kind, the host's for the pages that are marked `on_host`.
// The `accessors` are the other GPUs that may reach each new page.
// Throws CudaError if the GPU has no virtual memory management.
std::unique_ptr<PageSource> device_pages(int device, const DeviceSet& accessors,
                                         std::optional<HostPageKind> host = {});

// Creates and maps one such page, and gives it back. Throws CudaError if the driver refuses.
void try_host_page(int device, HostPageKind kind);

// cudaMalloc's memory, which only the layouts with segments can use. It can be shared by legacy
// IPC.
std::unique_ptr<PageSource> malloc_pages(int device);

}  // namespace rmm_ext
