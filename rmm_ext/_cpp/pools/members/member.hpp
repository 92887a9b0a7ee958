#pragma once

#include "pool/pages/device_pages.hpp"
#include "pools/members/budget.hpp"
#include "pools/members/needs.hpp"
#include "pools/pausing/pausing.hpp"

namespace rmm_ext {

class Member;

struct PoolOptions {
  std::size_t initial_bytes = 0;
  std::size_t maximum_bytes = unlimited;
  bool cross_stream_reuse = true;
  bool move_pages = true;
  std::size_t overflow_bytes = 0;  // of host memory
};

// The pools of one region in one family, or those for what is in no region. They pause together.
struct Section {
  enum class State : std::uint8_t {
    running,
    changing,  // another thread is pausing or resuming it, so only frees may touch it
    paused,
  };

  const Region* region;
  State state = State::running;
  std::vector<Member*> members{};
};

// The pools behind one of our RMM resources, which share its options and its maximum.
struct Family : Share, std::enable_shared_from_this<Family> {
  PoolOptions options;
  std::map<const Region*, std::shared_ptr<Section>> sections;
  Member* usual = nullptr;            // paged, and in no region; valid until the family is replaced
  bool replaced = false;              // no resource refers to it any more
  std::uint64_t failed_requests = 0;  // after every retry
};

// One pool of a family. It keeps the budget and the listeners up to date with what the pool does.
// The caller holds the device's lock.
class Member final : PoolOwner {
 public:
  Member(Device& device, Budget& budget, std::shared_ptr<Family> family,
         std::shared_ptr<Section> section, PoolKind kind, std::unique_ptr<PageSource> source);

  // Throws OutOfMemory or CudaError.
  Block* allocate(const Request& request) {
    Block* block = pool.allocate(request.bytes, request.stream, request.destination);
    if (!block) [[unlikely]]
      throw refusal(request.bytes);
    note_live(*block, request.client, block->bytes);
    return block;
  }
  Block* extend(Block* block, const Request& request);  // as for a pool
  void deallocate(Block* block, CUstream stream) noexcept {
    const bool is_torch = client_of(*block) == Client::torch;
    family->live.remove(block->bytes);
    if (!is_torch) [[unlikely]]
      forget_other_bytes(block->bytes);
    // RMM's callers promise a live stream. PyTorch's promise nothing.
    pool.deallocate(block, stream, !is_torch);
  }
  static Client client_of(const Block& block) noexcept { return Client(block.tag); }

  std::size_t trim(std::size_t keep_bytes = 0);  // as for a pool, in any state
  std::vector<Block> blocks() const;             // a paused pool's gaps are left out

  // Whether its blocks have no pages behind them, and whether it may be asked for more.
  bool is_paused() const noexcept { return paused_; }
  bool is_running() const noexcept { return section->state == Section::State::running; }
  void set_paused(bool paused) noexcept;

  std::size_t held_bytes() const noexcept { return pool.counters().held_bytes; }
  std::size_t host_bytes() const noexcept { return host_bytes_; }  // the part that is the host's
  std::size_t other_live_bytes() const noexcept { return other_live_bytes_; }
  bool is_needed_by_torch() const noexcept {
    return pool.counters().live_bytes > other_live_bytes_ || pool.serves_a_graph();
  }
  void leave_budget() noexcept { set_paused(true); }  // with what other libraries have left

  const PoolKind kind;
  const std::shared_ptr<Family> family;
  const std::shared_ptr<Section> section;
  Pool pool;
  Pausing pausing{pool};
  std::unique_ptr<HostCopy> spare_copy;  // that of the last pause, kept for the next

 private:
  void note_live(Block& block, Client client, std::size_t added) noexcept {
    block.tag = unsigned(client);
    family->live.add(added);
    if (client == Client::torch) [[likely]]
      return;
    other_live_bytes_ += added;
    budget_.other_bytes += added;
  }
  void forget_other_bytes(std::size_t bytes) noexcept;
  std::size_t margin_bytes() const noexcept;
  OutOfMemory refusal(std::size_t bytes) const;

  std::size_t room() const noexcept override;
  std::size_t likely_peak_bytes() const noexcept override;
  void page_created(const Page& page) noexcept override;
  void page_released(const Page& page) noexcept override;
  bool follows_mappings() const noexcept override { return anyone_listens(); }
  void mapping_changed(Range page, bool is_mapped) noexcept override;

  Device& device_;
  Budget& budget_;
  std::size_t other_live_bytes_ = 0, host_bytes_ = 0;
  bool paused_ = false;
};

}  // namespace rmm_ext
