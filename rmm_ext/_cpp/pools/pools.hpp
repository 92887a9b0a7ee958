#pragma once

#include "pools/recovery.hpp"

namespace rmm_ext {

// The fields of rmm_ext.Stats.
struct FamilyStats {
  std::size_t live_bytes = 0, peak_live_bytes = 0, held_bytes = 0, peak_held_bytes = 0;
  std::size_t other_live_bytes = 0, paused_bytes = 0, host_copy_bytes = 0, overflow_bytes = 0;
  std::uint64_t driver_calls = 0, page_moves = 0, stream_waits = 0, host_waits = 0;
  std::uint64_t failed_requests = 0;
};

// A device's pools together. Methods take the lock themselves, unless they say otherwise.
class Pools : public PerDevice<Pools> {
 public:
  explicit Pools(int index) : ledger(Ledger::of(index)) {}

  std::shared_ptr<Family> create(const PoolOptions& options);
  // Gives back or takes pages to suit the new sizes. If that fails, the old options stay.
  void configure(Family& family, const PoolOptions& options);
  FamilyStats stats_of(const Family& family) const noexcept;  // the caller holds the lock
  std::size_t trim(const Family* only = nullptr);             // returns the GPU's bytes
  // Takes the host memory that was kept for the next pause. The caller holds the lock, and destroys
  // the result without it.
  std::vector<std::unique_ptr<HostCopy>> take_spare_copies(const Family* only = nullptr);

  // Sets those of the device's own needs that are in `which`. Pools that no request can reach any
  // more give up their idle pages.
  void set_needs(unsigned which, unsigned needs);
  // The same on every device, for good. Returns the bytes of the live blocks that span pages.
  static std::size_t add_needs_of_library(unsigned needs);

  // PyTorch's settings: the most that may be held, and above what idle pages go back.
  void set_limit(std::size_t bytes);
  void set_collection_threshold(double share_of_limit);  // zero for none
  // After an allocation on `stream`. The caller holds the lock.
  void collect_garbage(CUstream stream) noexcept {
    if (overflow.is_active()) [[unlikely]]
      overflow.shrink(stream);
    if (budget.held.current() > collects_above_) [[unlikely]]
      collect_garbage_now();
  }

  // Lets this device and the others that this process allocates on reach each other's pages.
  // Libraries enable peer access without telling us, and that does not cover mapped pages.
  void join_peers() {
    if (!joined_.load(std::memory_order_relaxed)) [[unlikely]]
      join_peers_now();
  }
  void grant_access(int accessor);

  static int device_of(const void* ptr);  // -1 unless it lies on pages that we have mapped
  std::vector<Page> export_pages(const void* ptr, std::size_t bytes);  // none unless it does

  Ledger& ledger;
  Members& members = ledger.members;
  Device& device = members.device;
  Budget& budget = members.budget;
  Overflow overflow{members};
  Recovery recovery{ledger, overflow};

 private:
  void follow_needs();
  std::size_t bytes_that_span_pages();
  void join_peers_now();
  void apply_settings();
  void collect_garbage_now() noexcept;

  std::atomic<bool> joined_{false};
  double collection_threshold_ = 0;
  std::size_t collects_above_ = unlimited;
  std::size_t last_held_ = 0, most_collected_from_ = 0;
};

}  // namespace rmm_ext
