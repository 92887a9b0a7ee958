#pragma once

#include "pools/ledger/entry.hpp"

namespace rmm_ext {

// Ties an entry to the memory that it was given, and gives that back to where it came from,
// whatever resource has been swapped in since.
class Sources {
 public:
  explicit Sources(Members& members) : members_(members), budget_(members.budget) {}

  void accept(Entry& entry, Member& member, Block* block) noexcept {
    budget_.torch_bytes += entry.request.bytes = block->bytes;
    entry.block = block;
    entry.ptr = block->pointer();
    entry.source = Entry::Source::pool;
    entry.backing = &member;
  }

  void accept(Entry& entry, std::unique_ptr<ForeignBlock> block) noexcept {
    const std::size_t bytes = entry.request.bytes;
    entry.ptr = block->ptr;
    entry.source = Entry::Source::foreign;
    entry.backing = members_.containing(entry.ptr);
    entry.foreign = std::move(block);
    budget_.torch_bytes += bytes;
    if (!entry.backing) budget_.hold(nullptr, size_of(bytes), bytes);
  }

  void give_back(Entry& entry) noexcept {
    const std::size_t bytes = entry.request.bytes;
    if (!entry.paused) budget_.torch_bytes -= bytes;
    if (entry.source == Entry::Source::pool) [[likely]] {
      entry.backing->deallocate(entry.block, entry.request.stream);
      if (entry.backing->family->replaced && !entry.backing->is_needed_by_torch()) [[unlikely]]
        members_.destroy_unused_later();
      return;
    }
    if (!entry.backing) budget_.release(nullptr, size_of(bytes), bytes);
    members_.device.destroy_unlocked(std::move(entry.foreign));
  }

 private:
  Members& members_;
  Budget& budget_;
};

}  // namespace rmm_ext
