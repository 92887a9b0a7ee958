#include "pools/members/member.hpp"

namespace rmm_ext {

Member::Member(Device& device, Budget& budget, std::shared_ptr<Family> family,
               std::shared_ptr<Section> section, PoolKind kind, std::unique_ptr<PageSource> source)
    : kind(kind),
      family(std::move(family)),
      section(std::move(section)),
      pool(*this, device.streams, device.captures, std::move(source), kind.layout),
      device_(device),
      budget_(budget) {}

Block* Member::extend(Block* block, const Request& request) {
  const std::size_t before = block ? block->bytes : 0;
  block = pool.extend(block, request.bytes, request.stream, request.destination);
  if (block) note_live(*block, request.client, block->bytes - before);
  return block;
}

void Member::forget_other_bytes(std::size_t bytes) noexcept {
  other_live_bytes_ -= bytes;
  if (!paused_) budget_.other_bytes -= bytes;
}

std::size_t Member::trim(std::size_t keep_bytes) {
  if (section->state == Section::State::changing || device_.captures.any()) return 0;
  if (spare_copy && !pausing.needs_pages()) spare_copy.reset();
  if (!paused_) return pool.trim(keep_bytes);
  const std::size_t left = held_bytes();  // by a pause or a resume that could not clean up
  if (left) device_.streams.synchronize();
  pausing.release_pages();
  if (!pausing.needs_pages()) pausing.contents.reset();
  return left;
}

std::vector<Block> Member::blocks() const {
  std::vector<Block> blocks = pool.blocks();
  if (paused_) std::erase_if(blocks, [](auto& block) { return block.state != Block::State::live; });
  return blocks;
}

void Member::set_paused(bool paused) noexcept {
  if (std::exchange(paused_, paused) == paused) return;
  budget_.other_bytes += paused ? -other_live_bytes_ : other_live_bytes_;
}

std::size_t Member::margin_bytes() const noexcept {
  return kind.region && is_running() ? kind.region->margin_bytes.load() : 0;
}

OutOfMemory Member::refusal(std::size_t bytes) const {
  const OutOfMemory error = budget_.refusal(bytes, family.get());
  if (!margin_bytes()) return error;
  return OutOfMemory(error.what() + (" torch_memory_saver's memory_margin_bytes keeps " +
                                     format_bytes(margin_bytes()) + " free."));
}

std::size_t Member::room() const noexcept {
  if (kind.overflows) return unlimited;  // those pages know their own two limits
  const std::size_t room = budget_.room(family.get()), margin = margin_bytes();
  try {
    return margin ? std::min(room, excess(obtainable_memory(device_.index), margin)) : room;
  } catch (const std::exception&) {
    return room;  // the attempt to grow reports what is wrong with the driver
  }
}

std::size_t Member::likely_peak_bytes() const noexcept {
  if (kind.overflows) return unlimited;
  // Hundreds of regions would use up the process's addresses. A pool that needs more asks again.
  const bool is_one_of_many = kind.region && kind.region->number > 16;
  return std::min(family->maximum_bytes, budget_.capacity) / (is_one_of_many ? 32 : 1);
}

void Member::page_created(const Page& page) noexcept {
  if (!page.on_host) return budget_.hold(family.get(), page.created_for, page.bytes);
  budget_.host_bytes += page.bytes;
  host_bytes_ += page.bytes;
}

void Member::page_released(const Page& page) noexcept {
  if (!page.on_host) return budget_.release(family.get(), page.created_for, page.bytes);
  budget_.reserved();  // which is about to fall
  budget_.host_bytes -= page.bytes;
  host_bytes_ -= page.bytes;
}

void Member::mapping_changed(Range page, bool is_mapped) noexcept {
  const Event::Kind change = is_mapped ? Event::Kind::page_mapped : Event::Kind::page_unmapped;
  const Request request{page.bytes, nullptr, Client::other, {}, kind.region};
  budget_.post({change, page.pointer(), request, 0, kind.layout != Layout::segments});
}

}  // namespace rmm_ext
