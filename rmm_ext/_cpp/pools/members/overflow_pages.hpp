#pragma once

#include "pool/pages/device_pages.hpp"
#include "pool/pool.hpp"
#include "pools/members/budget.hpp"

namespace rmm_ext {

// Creates and maps one page of the host's for this GPU, since a container may advertise them and
// then refuse. Throws CudaError if that fails. The caller holds the device's lock.
HostPageKind probe_host_pages(const Device& device);

// The GPU's pages for as long as it has any, and the host's for the rest of a row.
std::unique_ptr<PageSource> overflow_pages(const Device& device, HostPageKind kind,
                                           const Budget& budget, const Share& share, Layout layout);

}  // namespace rmm_ext
