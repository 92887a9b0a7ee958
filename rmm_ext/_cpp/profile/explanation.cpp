#include "profile/explanation.hpp"

#include "pools/ledger/ledger.hpp"

namespace rmm_ext {
namespace {

// A MemPool's own allocator can unmap its segments without telling us, as vLLM's does to sleep.
// Takes their blocks out of `resident`, and returns the segments' bytes.
std::size_t leave_out_unmapped(const Ledger& ledger, Resident& resident) {
  std::set<const PrivatePool::Segment*> unmapped;
  std::size_t bytes = 0;
  for (const auto& [_, pool] : ledger.private_pools.all()) {
    if (!pool->source) continue;
    const DriverScope scope(ledger.device.index);
    for (const auto& [ptr, segment] : pool->segments()) {
      CUdeviceptr start = 0;
      std::size_t length = 0;
      if (segment.entry->backing || !driver().address_range(&start, &length, CUdeviceptr(ptr)))
        continue;
      unmapped.insert(&segment);
      bytes += segment.entry->request.bytes;
    }
  }
  if (!bytes) return 0;
  ledger.live().for_each([&](const Entry& entry) {
    if (entry.source != Entry::Source::private_pool ||
        !unmapped.contains(entry.private_pool->segment_of(entry.ptr)))
      return;
    resident.torch_bytes -= entry.request.bytes;
    resident.unmapped.insert(entry.sample.tally);
    resident.unmapped_blocks.insert(entry.ptr);
  });
  return bytes;
}

// `find_lines` has given each sample its origin.
void list_blocks(Explanation& found, const Resident& resident) {
  const auto add = [&](const void* ptr, std::size_t bytes, const Sample& sample, bool is_torch) {
    if (resident.unmapped_blocks.contains(ptr)) return;
    LiveBlock& block =
        found.blocks.emplace_back(std::uintptr_t(ptr), bytes, sample.weight, is_torch);
    if (!sample.tally) return;
    block.stack = sample.tally->stack;
    if (sample.tally->origin) block.line = sample.tally->origin->id;
  };
  const Ledger& ledger = Ledger::of(found.device);
  ledger.live().for_each([&](const Entry& entry) {
    if (!entry.paused) add(entry.ptr, entry.requested_bytes, entry.sample, true);
  });
  ledger.profile.for_each_kept([&](const void* ptr, std::size_t bytes, const Sample& sample) {
    add(ptr, bytes, sample, false);
  });
}

void add_pool(Explanation& found, Member& member) {
  const std::string name = member.kind.region ? member.kind.region->name : "";
  if (member.kind.region && member.held_bytes()) found.region_bytes[name] += member.held_bytes();
  if (member.is_paused()) {
    if (member.pausing.needs_pages()) found.paused_bytes[name] += member.pausing.needed_bytes();
    return;
  }
  const Pool::Unused unused = member.pool.unused();
  found.graph_bytes += unused.for_graphs;
  found.idle_bytes += unused.in_idle_pages;
}

}  // namespace

Resident resident_in(const Members& members) {
  const Budget& budget = members.budget;
  Resident resident{
      budget.torch.active_bytes.current(), budget.other_bytes + budget.watched_bytes, {}};
  for (const auto& member : members.all())
    if (member->is_paused()) resident.paused.insert(member->kind.region);
  // A swap can leave a paused pool beside one that runs, and samples do not tell the two apart.
  for (const auto& member : members.all())
    if (!member->is_paused() && member->held_bytes()) resident.paused.erase(member->kind.region);
  return resident;
}

Explanation explain_locked(Device& device, std::size_t top, bool asks_free_bytes,
                           bool lists_blocks) {
  const Members& members = Members::of(device.index);
  const Budget& budget = members.budget;
  const Profile& profile = Profile::of(device.index);
  Resident resident = resident_in(members);
  const std::size_t unmapped = leave_out_unmapped(Ledger::of(device.index), resident);
  Explanation found{device.index, find_lines(profile, resident, top)};
  if (lists_blocks) list_blocks(found, resident);
  found.samples = profile.sampler.interval() != unlimited;
  found.is_capturing = device.captures.any();
  found.has_pool = members.newest();
  found.cap = budget.cap(members.newest());
  found.graph_bytes = excess(budget.torch_bytes, unmapped + resident.torch_bytes);
  found.held_bytes = budget.held.current() + budget.watched_bytes - unmapped;
  if (unmapped) found.paused_bytes["MemPools with their own allocator"] = unmapped;
  found.overflow_bytes = budget.host_bytes;

  for (const auto& member : members.all()) add_pool(found, *member);
  const std::size_t live = resident.torch_bytes + resident.other_bytes;
  found.stranded_bytes =
      excess(found.held_bytes + found.overflow_bytes, live + found.graph_bytes + found.idle_bytes);

  found.total_bytes = budget.capacity;
  found.knows_free_bytes = asks_free_bytes;
  if (asks_free_bytes) {
    found.free_bytes = free_memory(device.index);
    found.outside_bytes = excess(found.total_bytes, found.free_bytes + found.held_bytes);
  }
  return found;
}

std::string explain_failure(const char* reason, Device& device, std::size_t request_bytes) try {
  constexpr std::size_t lines_in_an_error = 5;
  const Explanation explanation = explain_locked(device, lines_in_an_error, true);
  return reason + ("\n" + to_text(explanation)) + "\n" + cure_for(request_bytes, explanation);
} catch (const CudaError&) {  // the lack of memory is still what the caller must hear of
  return reason;
}

std::string report_failure(const char* reason, Device& device, const Request& request,
                           Family* family) {
  if (family) ++family->failed_requests;
  Members::of(device.index).budget.post(Profile::of(device.index).failure(request));
  return explain_failure(reason, device, request.bytes);
}

}  // namespace rmm_ext
