// The pool with no GPU and no driver: it only counts, and all work finishes at once.
#pragma once

#include <unordered_map>

#include "pool/pool.hpp"

namespace rmm_ext {

class DryRun final : PoolOwner {
 public:
  DryRun(std::size_t capacity, bool cross_stream_reuse, std::string_view rule_off)
      : capacity_(capacity),
        pool_(*this, streams_, captures_, std::make_unique<CountedPages>(capacity), Layout::paged) {
    pool_.options.cross_stream_reuse = cross_stream_reuse;
    if (rule_off.empty()) return;
    const auto rule = std::ranges::find(policy::rule_names, rule_off);
    if (rule == policy::rule_names.end())
      throw std::invalid_argument("The policy has no rule " + std::string(rule_off) + ".");
    pool_.options.rules_off.set(rule - policy::rule_names.begin());
  }

  static std::vector<std::string> rules() {
    return {policy::rule_names.begin(), policy::rule_names.end()};
  }

  // `id` names the block until its free; streams are any numbers, with 0 the default one.
  void allocate(std::int64_t id, std::size_t bytes, std::uintptr_t stream) {
    Block*& block = live_[id];
    if (block) throw std::invalid_argument("Block " + std::to_string(id) + " is live already.");
    // Far from the handles that mean something to CUDA.
    const auto handle = reinterpret_cast<CUstream>(stream << 4);
    streams_.declare_permanent(handle);  // as PyTorch's are
    if (bytes && !(block = pool_.allocate(bytes, handle)))
      throw OutOfMemory("The pool has no room for " + format_bytes(bytes) + " on a card of " +
                        format_bytes(capacity_) + ".");
  }

  // Ignores blocks that it does not know, such as those older than a recording.
  void deallocate(std::int64_t id) noexcept {
    if (const auto found = live_.extract(id); found && found.mapped())
      pool_.deallocate(found.mapped(), found.mapped()->stream, true);
  }

  Pool& pool() noexcept { return pool_; }

 private:
  struct IdleStreams final : Streams {
    IdleStreams() : Streams(-1) {}
    bool is_capturing(CUstream) override { return false; }
    StreamId id_of(CUstream stream) override { return std::uintptr_t(stream); }
    std::optional<std::vector<CudaEvent>> record_permanent() override {
      return std::vector<CudaEvent>();
    }
    std::optional<CudaEvent> record_device() override { return CudaEvent(); }
    void synchronize() override {}
  };

  struct CountedPages final : PageSource {
    explicit CountedPages(std::size_t bytes) : total(bytes), left(bytes) {}
    std::size_t granule() const noexcept override { return 2 * MiB; }
    std::size_t capacity() const noexcept override { return total; }
    std::size_t free_bytes() override { return left; }
    std::uintptr_t reserve(std::size_t bytes) override { return std::exchange(next, next + bytes); }
    void release(const Page& page) override { left += page.bytes; }
    bool map(std::span<Page> row) override {
      std::size_t fresh = 0;
      for (Page& page : row) {
        if (page.handle) continue;
        fresh += page.bytes;
        page.handle = ++handles;
      }
      if (fresh > left) return false;
      left -= fresh;
      return true;
    }

    std::size_t total, left;
    std::uintptr_t next = 2 * MiB, handles = 0;
  };

  std::size_t room() const noexcept override { return unlimited; }
  std::size_t likely_peak_bytes() const noexcept override { return unlimited; }

  const std::size_t capacity_;
  IdleStreams streams_;
  Captures captures_;
  Pool pool_;
  std::unordered_map<std::int64_t, Block*> live_;
};

}  // namespace rmm_ext
