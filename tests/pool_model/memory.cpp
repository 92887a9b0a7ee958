#include "memory.hpp"

namespace model {
namespace {

void split(auto& pieces, std::size_t cut) {
  auto* at = last_under(pieces, cut);
  if (!at || at->second.end <= cut) return;
  pieces.emplace(cut, at->second);
  at->second.end = cut;
}

}  // namespace

CUdeviceptr Memory::reserve(std::size_t bytes) {
  require(bytes && bytes % granule == 0, "a reservation is not in whole pages");
  ranges_[next_address_] = bytes;
  return std::exchange(next_address_, next_address_ + bytes);  // adjacent, to tempt a merge
}

void Memory::free_addresses(CUdeviceptr address, std::size_t bytes) {
  require(ranges_.contains(address) && ranges_[address] == bytes, "freed addresses not reserved");
  require(mappings_.lower_bound(address) == mappings_.lower_bound(address + bytes),
          "freed addresses that are still mapped");
  ranges_.erase(address);
}

Memory::Handle Memory::create(std::size_t bytes, bool on_host) {
  (on_host ? host_bytes_ : held_bytes_) += bytes;
  if (spare_handles_.empty()) spare_handles_.push_back(++last_handle_);
  const Handle handle = spare_handles_.back();  // a driver reuses them
  spare_handles_.pop_back();
  pages_.emplace(handle, Page{bytes, on_host});
  return handle;
}

void Memory::release(Handle handle) {
  require(pages_.contains(handle) && !pages_.at(handle).released, "released an unknown page");
  pages_.at(handle).released = true;
  forget_if_unused(handle);
}

void Memory::forget_if_unused(Handle handle) {
  const Page& page = pages_.at(handle);
  if (!page.released || page.mappings) return;
  (page.on_host ? host_bytes_ : held_bytes_) -= page.bytes;
  pages_.erase(handle);
  spare_handles_.push_back(handle);
}

void Memory::map(CUdeviceptr address, std::size_t bytes, Handle handle) {
  require(pages_.contains(handle) && !pages_.at(handle).released, "mapped an unknown page");
  Page& page = pages_.at(handle);
  require(bytes == page.bytes && address % granule == 0, "mapped part of a page, or misaligned");
  require(!page.exported, "moved an exported page");
  const auto* range = last_under(ranges_, address + 1);
  require(range && address + bytes <= range->first + range->second,
          "mapped outside one reservation");
  const auto* below = last_under(mappings_, address + bytes);
  require(!below || below->first + below->second.bytes <= address, "mapped over a mapping");
  moves_ += page.mappings++ > 0;
  mappings_.emplace(address, Mapping{handle, bytes});
  adopt_homeless(address);
}

// The blocks that a pause took the pages from lie on this one now.
void Memory::adopt_homeless(CUdeviceptr mapping) {
  std::erase_if(homeless_, [](const auto& piece) { return !piece.second.use->wanted(); });
  const CUdeviceptr end = mapping + mappings_.at(mapping).bytes;
  for (const CUdeviceptr cut : {mapping, end}) split(homeless_, cut);
  for (auto at = homeless_.lower_bound(mapping); at != homeless_.end() && at->first < end;) {
    const Piece& piece = at->second;
    require(piece.use->region->changing, "a page was mapped under a paused block");
    Page& page = pages_.at(mappings_.at(mapping).handle);
    page.region = piece.use->region;
    page.used_through = mapping;
    page.pieces.emplace(at->first - mapping, Piece{piece.end - mapping, piece.use, mapping});
    at = homeless_.erase(at);
  }
}

CUdeviceptr Memory::allocate(std::size_t bytes) {
  const CUdeviceptr address = reserve((bytes / granule + 1) * granule);
  const Handle handle = create(bytes, false);
  pages_.at(handle).from_malloc = true;
  map(address, bytes, handle);
  allow(address, bytes);
  release(handle);
  return address;
}

void Memory::free(CUdeviceptr address) {
  require(mappings_.contains(address), "freed what the driver had not allocated");
  unmap(address, mappings_.at(address).bytes);
  ranges_.erase(address);
}

void Memory::copy(CUdeviceptr address, std::size_t bytes, Time time, bool restores) {
  for (const CUdeviceptr end = address + bytes; address < end;) {
    auto* at = last_under(mappings_, address + 1);
    require(at && address < at->first + at->second.bytes && at->second.accessible,
            "copied memory that is not mapped");
    for (const auto& [_, piece] : pages_.at(at->second.handle).pieces)
      require(!piece.use->live ||
                  timeline_.everything_precedes(piece.use->region->changing_since, 0) || restores,
              "a block was saved under queued work");
    const CUdeviceptr stop = std::min<CUdeviceptr>(end, at->first + at->second.bytes);
    at->second.copied_at = time;
    if (restores) at->second.restored_bytes += stop - address;
    address = stop;
  }
}

void Memory::check_resumed(const Region& region) const {
  require(!homeless_bytes(region), "a block or a graph has no memory after a resume");
  for (const auto& [_, page] : pages_)
    for (const auto& [_, piece] : page.pieces) {
      if (page.region != &region || page.from_malloc || !piece.use->wanted()) continue;
      const Mapping& mapping = mappings_.at(piece.through);
      require(mapping.accessible, "a block is not accessible after a resume");
      require(!region.kept || !piece.use->live || mapping.restored_bytes == mapping.bytes,
              "a block lost its contents in a pause");
      require(timeline_.precedes(Timeline::legacy, mapping.copied_at, 0),
              "a resume returned before the contents were back");
    }
}

bool Memory::has_page_of(const Region& region) const {
  return std::ranges::any_of(pages_, [&](auto& page) {
    return page.second.region == &region && !page.second.from_malloc;
  });
}

bool Memory::has_block_of(const Region& region) const {
  return homeless_bytes(region) || std::ranges::any_of(pages_, [&](const auto& entry) {
           const Page& page = entry.second;
           return page.region == &region && !page.from_malloc &&
                  std::ranges::any_of(page.pieces,
                                      [](auto& piece) { return piece.second.use->wanted(); });
         });
}

std::size_t Memory::homeless_bytes(const Region& region) const {
  std::size_t granules = 0;
  for (CUdeviceptr counted = 0; const auto& [address, piece] : homeless_) {
    if (piece.use->region != &region || !piece.use->wanted()) continue;
    const CUdeviceptr first = std::max(counted, address / granule);
    granules += (counted = (piece.end + granule - 1) / granule) - first;
  }
  return granules * granule;
}

bool Memory::is_on_host(CUdeviceptr address, std::size_t bytes) const {
  for (auto at = mappings_.lower_bound(address + bytes); host_bytes_ && at != mappings_.begin();) {
    if (--at; at->first + at->second.bytes <= address) break;
    if (pages_.at(at->second.handle).on_host) return true;
  }
  return false;
}

bool Memory::is_in_one_page(CUdeviceptr address, std::size_t bytes) const {
  return last_under(mappings_, address + 1) == last_under(mappings_, address + bytes);
}

bool Memory::is_from_malloc(CUdeviceptr address) const {
  const auto* at = last_under(mappings_, address + 1);
  return at && address < at->first + at->second.bytes && pages_.at(at->second.handle).from_malloc;
}

const Region* Memory::region_at(CUdeviceptr address) const {
  const auto* at = last_under(mappings_, address + 1);
  const bool is_mapped = at && address < at->first + at->second.bytes;
  return is_mapped ? pages_.at(at->second.handle).region : nullptr;
}

void Memory::let_cpu_in(CUdeviceptr mapping) {
  require(pages_.at(mappings_.at(mapping).handle).on_host, "the CPU was let into a GPU's page");
  mappings_.at(mapping).cpu_is_in = true;
}

void Memory::Mapping::add(const Use& use) {
  used_until = std::max(used_until, use.replayed_until());
  for (const auto& [stream, time] : use.queued_at_free)
    queued[stream] = std::max(queued[stream], time);
}

bool Memory::is_over(const Use& use, StreamId later) const {
  return timeline_.precedes(use.queued_at_free, later) &&
         timeline_.everything_precedes(use.replayed_until(), later);
}

void Memory::allow(CUdeviceptr address, std::size_t bytes) {
  require(bytes, "set access on nothing");
  for (const CUdeviceptr end = address + bytes; address != end;) {
    require(address < end && mappings_.contains(address),
            "set access on other than whole mappings");
    mappings_.at(address).accessible = true;
    address += mappings_.at(address).bytes;
  }
}

void Memory::unmap(CUdeviceptr address, std::size_t bytes) {
  for (const CUdeviceptr end = address + bytes; address != end;) {
    require(address < end && mappings_.contains(address), "unmapped other than whole mappings");
    Mapping mapping = mappings_.extract(address).mapped();
    Page& page = pages_.at(mapping.handle);
    for (const auto& [start, piece] : page.pieces) {
      if (piece.through != address) continue;
      if (const Region* region = piece.use->region;
          !page.from_malloc && (region->changing || region->paused)) {
        if (piece.use->wanted())
          homeless_.emplace(address + start, Piece{address + piece.end, piece.use, 0});
        if (region->paused) continue;  // nothing has been queued on it since
        // Other threads go on queueing work, but none of it on this region.
        const Use& use = *piece.use;
        if (use.wanted() || std::max(use.freed_at, use.replayed_until()) > region->changing_since) {
          mapping.used_until = std::max(mapping.used_until, region->changing_since);
          continue;
        }
      }
      require(!piece.use->live, "unmapped a live block");
      require(!piece.use->wanted_by_graph(), "unmapped the memory of a live graph");
      mapping.add(*piece.use);
    }
    require(
        timeline_.everything_precedes(mapping.used_until, 0) && timeline_.finished(mapping.queued),
        "unmapped under queued work");
    require(timeline_.precedes(Timeline::legacy, mapping.copied_at, 0), "unmapped under a copy");
    --page.mappings;
    forget_if_unused(mapping.handle);
    address += mapping.bytes;
  }
}

std::vector<CUdeviceptr> Memory::addresses_of(Handle handle) const {
  std::vector<CUdeviceptr> addresses;
  for (const auto& [address, mapping] : mappings_)
    if (mapping.handle == handle) addresses.push_back(address);
  return addresses;
}

void Memory::claim(CUdeviceptr address, std::size_t bytes, const std::shared_ptr<Use>& use) {
  for (const CUdeviceptr end = address + bytes; address < end;) {
    const auto* at = last_under(mappings_, address + 1);
    require(at && address < at->first + at->second.bytes, "a block is not mapped");
    require(at->second.accessible, "a block is not accessible");
    require(at->second.cpu_is_in == pages_.at(at->second.handle).on_host,
            "the CPU cannot read a page of the host's");
    const CUdeviceptr stop = std::min<CUdeviceptr>(end, at->first + at->second.bytes);
    claim_in_page(at->first, address - at->first, stop - at->first, use);
    address = stop;
  }
}

void Memory::claim_in_page(CUdeviceptr mapping, std::size_t start, std::size_t end,
                           const std::shared_ptr<Use>& use) {
  Page& page = pages_.at(mappings_.at(mapping).handle);
  auto& pieces = page.pieces;
  const Region* const region = std::exchange(page.region, use->region);
  require(!region || region == use->region, "two regions share a page");
  const bool used_before = std::exchange(mappings_.at(mapping).used, true);
  if (std::exchange(page.used_through, mapping) != mapping) {
    require(std::ranges::none_of(pieces, [](const auto& piece) { return piece.second.use->live; }),
            "a page is in use at two addresses");
    returns_ += used_before;
  }
  for (const std::size_t cut : {start, end}) split(pieces, cut);
  for (auto at = pieces.lower_bound(start); at != pieces.end() && at->first < end;) {
    const Piece& piece = at->second;
    check_reuse(*piece.use, *use);
    if (const auto old = mappings_.find(piece.through); old != mappings_.end())
      old->second.add(*piece.use);
    at = pieces.erase(at);
  }
  pieces.emplace(start, Piece{end, use, mapping});
}

void Memory::check_reuse(const Use& before, const Use& next) const {
  require(!before.live, "two live blocks share a physical byte");
  require(!before.peer || before.peer->precedes(before.peer_stream, before.peer_freed_at, 0),
          "memory was reused before the work of another GPU's recorded stream");
  if (before.wanted_by_graph()) {
    require(next.graph == before.graph, "a live graph's memory went to another");
    require(next.stream == before.stream, "a graph's memory changed stream in its capture");
  } else if (next.graph) {  // it may be replayed on any stream
    require(is_over(before, 0), "a graph was given memory that is still in use");
  } else if (before.graph || before.stream != next.stream) {
    require(is_over(before, next.stream),
            "another stream reused memory before the work queued at its free");
  } else {
    for (const StreamId recorded : before.recorded)
      require(timeline_.precedes(recorded, before.freed_at, next.stream),
              "memory was reused before a recorded stream's work");
  }
}

std::size_t Memory::pinned_bytes(bool on_host) const {
  std::size_t bytes = 0;
  for (const auto& [_, page] : pages_)
    if (page.on_host == on_host &&
        std::ranges::any_of(page.pieces, [](auto& piece) { return piece.second.use->wanted(); }))
      bytes += page.bytes;
  return bytes;
}

}  // namespace model
