#include "pools/members/overflow_pages.hpp"

#include "base/errors.hpp"
#include "pool/policy.hpp"

namespace rmm_ext {
namespace {

struct OverflowRoom {
  std::size_t on_device, on_host;
};

class OverflowPages final : public PageSource {
 public:
  OverflowPages(std::unique_ptr<PageSource> driver, const Budget& budget, const Share& share,
                Layout layout)
      : driver_(std::move(driver)), budget_(budget), share_(share), layout_(layout) {}

  std::size_t granule() const noexcept override { return driver_->granule(); }
  std::size_t capacity() const noexcept override {
    return std::min(share_.maximum_bytes, driver_->capacity()) + share_.maximum_host_bytes;
  }
  bool exportable() const noexcept override { return driver_->exportable(); }
  std::size_t free_bytes() override {
    const OverflowRoom left = room();
    return left.on_device + left.on_host;
  }

  std::uintptr_t reserve(std::size_t bytes) override { return driver_->reserve(bytes); }
  void free_addresses(Range range) noexcept override { driver_->free_addresses(range); }
  std::size_t spare_addresses() const noexcept override { return driver_->spare_addresses(); }
  void unmap(Range range) override { driver_->unmap(range); }
  void release(const Page& page) override { driver_->release(page); }
  void discard(const Page& page) noexcept override { driver_->discard(page); }
  void grant_access(Range range, int accessor) override { driver_->grant_access(range, accessor); }

  // One ends where the GPU's room does. None is large, in case that room is less than it seems.
  void divide(std::vector<Page>& row) override {
    if (layout_ != Layout::paged) return;
    std::size_t on_device = round_down(room().on_device, granule());
    const std::size_t largest = round_up(policy::usual_page, granule());
    std::vector<Page> divided;
    for (Page page : row) {
      if (page.handle) divided.push_back(page);
      for (std::size_t left = page.handle ? 0 : page.bytes; left; left -= page.bytes) {
        page.bytes = std::min({left, largest, on_device ? on_device : left});
        on_device = excess(on_device, page.bytes);
        divided.push_back(page);
      }
    }
    row = std::move(divided);
  }

  bool map(std::span<Page> row) override {
    const OverflowRoom left = room();
    // The free figure can be too high: page tables take some, and other processes grow meanwhile.
    for (const std::size_t doubt : {std::size_t{0}, 64 * MiB, unlimited}) {
      const std::size_t on_device = excess(left.on_device, doubt);
      std::vector<Page> placed(row.begin(), row.end());
      if (place(placed, on_device) > left.on_host) break;
      if (driver_->map(placed)) {
        std::ranges::copy(placed, row.begin());
        return true;
      }
      if (!on_device) break;
    }
    return false;
  }

 private:
  OverflowRoom room() {
    return {std::min(budget_.room(&share_), driver_->free_bytes()), budget_.room_on_host(share_)};
  }

  // Returns the bytes that go to the host.
  static std::size_t place(std::span<Page> row, std::size_t on_device) noexcept {
    std::size_t on_host = 0;
    for (Page& page : row) {
      if (page.handle) continue;
      page.on_host = page.bytes > on_device;
      if (page.on_host) on_host += page.bytes;
      if (!page.on_host) on_device -= page.bytes;
    }
    return on_host;
  }

  const std::unique_ptr<PageSource> driver_;
  const Budget& budget_;
  const Share& share_;
  const Layout layout_;
};

}  // namespace

HostPageKind probe_host_pages(const Device& device) {
  for (HostPageKind kind{true};; kind.exportable = false) {
    try {
      try_host_page(device.index, kind);
      return kind;
    } catch (const CudaError& error) {
      if (kind.exportable) continue;
      throw CudaError(
          error.status, device.index,
          "overflow needs pages of host memory, which the driver refuses for GPU " +
              std::to_string(device.index) +
              ". They need a driver for CUDA 12.2 or later, and a container must allow "
              "NUMA system calls (Docker: --cap-add SYS_NICE). Or leave overflow out.\n" +
              error.what());
    }
  }
}

std::unique_ptr<PageSource> overflow_pages(const Device& device, HostPageKind kind,
                                           const Budget& budget, const Share& share,
                                           Layout layout) {
  return std::make_unique<OverflowPages>(device_pages(device.index, device.accessors, kind), budget,
                                         share, layout);
}

}  // namespace rmm_ext
