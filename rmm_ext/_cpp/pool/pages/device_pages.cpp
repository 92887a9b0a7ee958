#include "pool/pages/device_pages.hpp"

#include <sys/resource.h>

#include <numeric>

namespace rmm_ext {
namespace {

class DevicePages final : public PageSource {
 public:
  DevicePages(int device, const DeviceSet& accessors, std::optional<HostPageKind> host)
      : device_(device), accessors_(accessors), capacity_(total_memory(device_)), host_(host) {
    granule_ = std::lcm(granularity_of(properties({})), 2 * MiB);
    if (host_) granule_ = std::lcm(granularity_of(host_properties(first_node())), granule_);
  }

  std::size_t granule() const noexcept override { return granule_; }
  std::size_t capacity() const noexcept override { return capacity_; }
  bool exportable() const noexcept override {
    return (!flags_ || flags_->exportable) && (!host_ || host_->exportable);
  }
  std::size_t free_bytes() override { return obtainable_memory(device_); }

  std::uintptr_t reserve(std::size_t bytes) override {
    DriverScope scope(device_);
    CUdeviceptr address = 0;
    const bool full = driver().address_reserve.fails_with(CUDA_ERROR_OUT_OF_MEMORY, device_,
                                                          &address, bytes, granule_, 0ull, 0ull);
    return full ? 0 : address;
  }

  void free_addresses(Range range) noexcept override {
    try {
      DriverScope scope(device_);
      driver().address_free.checked(device_, range.address, range.bytes);
    } catch (const std::exception& error) {
      warn(error, "The addresses stay reserved until the process ends.");
    }
  }

  // Under `ulimit -v`, the host's allocations need the same addresses.
  std::size_t spare_addresses() const noexcept override {
    rlimit limit{};
    getrlimit(RLIMIT_AS, &limit);
    return limit.rlim_cur == RLIM_INFINITY ? unlimited : limit.rlim_cur / 16;
  }

  bool map(std::span<Page> row) override {
    DriverScope scope(device_);
    if (!flags_ && !std::ranges::all_of(row, &Page::on_host) && !choose_flags(row.front().address))
      return false;
    Attempt attempt(row);
    if (!try_map(attempt, flags_.value_or(Flags{}), accessors_)) {
      attempt.throw_unless_full(device_);
      return false;
    }
    attempt.keep();
    return true;
  }

  void unmap(Range range) override {
    DriverScope scope(device_);
    driver().unmap.checked(device_, range.address, range.bytes);
  }

  void release(const Page& page) override {
    DriverScope scope(device_);
    driver().unmap.checked(device_, page.address, page.bytes);
    discard(page);
  }

  void discard(const Page& page) noexcept override {
    try {
      driver().release.checked(device_, page.handle);
    } catch (const std::exception& error) {  // it is unreachable now, so it must count as gone
      warn(error, "The page stays allocated until the process ends.");
    }
  }

  void grant_access(Range range, int accessor) override {
    DriverScope scope(device_);
    if (const CUresult status = allow(range, DeviceSet().set(accessor)))
      throw_cuda_error(status, driver().set_access.symbol, device_);
  }

  void try_host_page() const {
    DriverScope scope(device_);
    CUdeviceptr address = 0;
    driver().address_reserve.checked(device_, &address, granule_, granule_, 0ull, 0ull);
    const ScopeExit give_back{[&] { driver().address_free(address, granule_); }};
    Page page{{address, granule_}, 0, small};
    page.on_host = true;
    Attempt attempt({&page, 1});
    if (!try_map(attempt, {}, accessors_))
      throw_cuda_error(attempt.status, attempt.failed_call, device_);
  }

 private:
  struct Flags {
    bool rdma, exportable, fabric;
  };

  // Driver calls on a row of pages, which are taken back unless they are kept.
  struct Attempt {
    explicit Attempt(std::span<Page> row) : row(row) { created.reserve(row.size()); }
    ~Attempt() {
      for (const Page& page : row.first(mapped)) driver().unmap(page.address, page.bytes);
      for (const auto handle : created) driver().release(handle);
    }

    bool call(const auto& function, auto... arguments) {
      return note(function.symbol, function(arguments...));
    }
    bool note(const char* symbol, CUresult result) {
      failed_call = symbol;
      return (status = result) == CUDA_SUCCESS;
    }
    void throw_unless_full(int device) const {
      // WSL2 finds out that memory is full only when access is set, and then says "not ready".
      if (status != CUDA_ERROR_OUT_OF_MEMORY && status != CUDA_ERROR_NOT_READY)
        throw_cuda_error(status, failed_call, device);
    }
    void keep() noexcept {
      created.clear();
      mapped = 0;
    }

    std::span<Page> row;
    std::vector<CUmemGenericAllocationHandle> created;
    std::size_t mapped = 0;
    CUresult status = CUDA_SUCCESS;
    const char* failed_call = "";
  };

  bool try_map(Attempt& attempt, Flags flags, const DeviceSet& accessors) const {
    for (Page& page : attempt.row) {
      if (page.handle) continue;
      if (!create(attempt, page, flags)) return false;
      attempt.created.push_back(page.handle);
    }
    for (const Page& page : attempt.row) {
      if (!attempt.call(driver().map, page.address, page.bytes, 0ul, page.handle, 0ull))
        return false;
      ++attempt.mapped;
    }
    const std::uintptr_t start = attempt.row.front().address;
    const CUresult status = allow({start, attempt.row.back().end() - start}, accessors);
    return attempt.note(driver().set_access.symbol, status) && let_cpu_in(attempt);
  }

  // The host's pages come from the NUMA node nearest to the GPU, or else from any that has them.
  bool create(Attempt& attempt, Page& page, Flags flags) const {
    CUmemAllocationProp wanted = page.on_host ? host_properties(first_node()) : properties(flags);
    if (attempt.call(driver().create, &page.handle, page.bytes, &wanted, 0ull)) return true;
    constexpr int most_nodes = 64;
    for (int node = 0; page.on_host && nearest_node_ >= 0 && node < most_nodes; ++node) {
      wanted.location.id = node;
      if (driver().create(&page.handle, page.bytes, &wanted, 0ull) == CUDA_SUCCESS) return true;
    }
    return false;
  }

  // The driver reports these pages as host memory, so libraries read them with the CPU.
  bool let_cpu_in(Attempt& attempt) const {
    CUmemAccessDesc right{};
    right.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    right.location.id = first_node();
    right.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return std::ranges::all_of(attempt.row, [&](const Page& page) {
      return !page.on_host ||
             attempt.call(driver().set_access, page.address, page.bytes, &right, 1ul);
    });
  }

  int first_node() const noexcept { return std::max(nearest_node_, 0); }

  // Tries the flags on one page, because a system can advertise one and then refuse it: WSL2 does
  // that for RDMA, and any host without an IMEX channel for fabric handles.
  bool choose_flags(std::uintptr_t address) {
    const auto has = [&](CUdevice_attribute which) {
      return device_attribute(device_, which) != 0;
    };
    const Flags offered{has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
                        has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
                        has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)};
    constexpr Flags best_first[] = {{true, true, true},   {true, true, false},  {false, true, true},
                                    {false, true, false}, {true, false, false}, {}};
    for (const Flags flags : best_first) {
      if (flags.rdma > offered.rdma || flags.exportable > offered.exportable ||
          flags.fabric > offered.fabric)
        continue;
      for (int tries = 0; tries < 2; ++tries) {  // a device that is briefly full refuses no flag
        Page page{{address, granule_}, 0, small};
        Attempt attempt({&page, 1});
        if (try_map(attempt, flags, {})) {
          flags_ = flags;
          return true;
        }
        if (!flags.rdma && !flags.exportable) attempt.throw_unless_full(device_);
      }
    }
    return false;
  }

  CUmemAllocationProp properties(Flags flags) const {
    CUmemAllocationProp wanted{};
    wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    wanted.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    wanted.location.id = device_;
    wanted.allocFlags.gpuDirectRDMACapable = flags.rdma;
    int handle_types = flags.exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0;
    if (flags.fabric) handle_types |= CU_MEM_HANDLE_TYPE_FABRIC;
    wanted.requestedHandleTypes = CUmemAllocationHandleType(handle_types);
    return wanted;
  }

  CUmemAllocationProp host_properties(int node) const {
    CUmemAllocationProp wanted = properties({false, host_->exportable, false});
    wanted.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    wanted.location.id = node;
    return wanted;
  }

  std::size_t granularity_of(const CUmemAllocationProp& wanted) const {
    DriverScope scope(device_);
    std::size_t bytes = 0;
    driver().granularity.checked(device_, &bytes, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return bytes;
  }

  CUresult allow(Range range, const DeviceSet& accessors) const {
    CUmemAccessDesc rights[max_devices]{};
    std::size_t count = 0;
    for (int device = 0; device < max_devices; ++device) {
      if (device != device_ && !accessors.test(device)) continue;
      rights[count].location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      rights[count].location.id = device;
      rights[count++].flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    return driver().set_access(range.address, range.bytes, +rights, count);
  }

  const int device_;
  const DeviceSet& accessors_;
  const std::size_t capacity_;
  const std::optional<HostPageKind> host_;
  const int nearest_node_ =  // -1 without NUMA
      host_ ? device_attribute(device_, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID) : -1;
  std::size_t granule_ = 0;
  std::optional<Flags> flags_;
};

class MallocPages final : public PageSource {
 public:
  explicit MallocPages(int device) : device_(device), capacity_(total_memory(device)) {}

  std::size_t granule() const noexcept override { return block_alignment; }
  std::size_t capacity() const noexcept override { return capacity_; }
  std::size_t free_bytes() override { return obtainable_memory(device_); }
  std::uintptr_t reserve(std::size_t) override { return 0; }
  bool map(std::span<Page>) override { return false; }

  bool create_segment(Page& page) override {
    DriverScope scope(device_);
    CUdeviceptr address = 0;
    if (driver().allocate.fails_with(CUDA_ERROR_OUT_OF_MEMORY, device_, &address, page.bytes))
      return false;
    page.handle = page.address = address;
    return true;
  }

  void release(const Page& page) override {
    DriverScope scope(device_);
    driver().free.checked(device_, page.address);
  }

 private:
  const int device_;
  const std::size_t capacity_;
};

}  // namespace

std::unique_ptr<PageSource> device_pages(int device, const DeviceSet& accessors,
                                         std::optional<HostPageKind> host) {
  if (!supports_virtual_memory(device))
    throw CudaError(CUDA_ERROR_NOT_SUPPORTED, device,
                    "GPU " + std::to_string(device) +
                        " has no virtual memory management. Use rmm.mr.PoolMemoryResource there.");
  return std::make_unique<DevicePages>(device, accessors, host);
}

std::unique_ptr<PageSource> malloc_pages(int device) {
  return std::make_unique<MallocPages>(device);
}

void try_host_page(int device, HostPageKind kind) { DevicePages(device, {}, kind).try_host_page(); }

}  // namespace rmm_ext
