#include "pools/pause.hpp"

#include "pools/pausing/host_limit.hpp"
#include "pools/pausing/openings.hpp"
#include "pools/pools.hpp"

namespace rmm_ext {
namespace {

using State = Section::State;
using SectionList = std::vector<std::shared_ptr<Section>>;
using MemberList = std::vector<Member*>;

std::size_t held_by(const MemberList& members) noexcept {
  std::size_t bytes = 0;
  for (const Member* member : members) bytes += member->held_bytes();
  return bytes;
}

std::size_t needed_by(const MemberList& members, bool with_overflow = true) noexcept {
  std::size_t bytes = 0;
  for (const Member* member : members)
    if (with_overflow || !member->kind.overflows) bytes += member->pausing.needed_bytes();
  return bytes;
}

// The pools whose pages can go. Overflow's come last, since they can do without the GPU's memory.
MemberList pausable_in(const SectionList& sections) {
  MemberList members;
  for (const bool overflows : {false, true})
    for (const auto& section : sections)
      for (Member* member : section->members)
        if (!member->kind.from_malloc && member->kind.overflows == overflows)
          members.push_back(member);
  return members;
}

std::vector<Range> live_blocks_of(const Member& member) {
  std::vector<Range> ranges;
  for (const Block& block : member.blocks())
    if (block.state == Block::State::live) ranges.push_back({block.address, block.bytes});
  std::ranges::sort(ranges, {}, &Range::address);
  return ranges;
}

// Once one page has gone there is no way back that cannot fail, so the rest must follow.
void release_pages(const MemberList& members, bool may_fail) {
  const std::size_t held = held_by(members);
  for (Member* member : members)
    for (int tries = 1; member->held_bytes() && tries <= 2; ++tries) try {
        member->pausing.release_pages();
      } catch (const std::exception& error) {
        if (may_fail && held_by(members) == held) throw;
        if (tries == 2) warn(error, "Paused pages stay allocated until the next trim.");
      }
}

// Those of every GPU, since they share the host's memory. Returns whether there were any.
bool free_spare_copies() {
  bool found = false;
  for (int index = 0; index < max_devices; ++index) {
    Pools* const pools = Pools::if_made(index);
    if (!pools) continue;
    std::vector<std::unique_ptr<HostCopy>> spares;  // freed once the lock is released
    Device::Guard guard(pools->device);
    spares = pools->take_spare_copies();
    found |= !spares.empty();
  }
  return found;
}

// Keeps all but frees away from the sections, so that the lock can be released meanwhile. Unless it
// is finished, they go back to the state that they had.
class Change {
 public:
  Change(SectionList sections, State from)
      : members(pausable_in(sections)), sections_(std::move(sections)), state_(from) {
    for (const auto& section : sections_) section->state = State::changing;
  }
  Change(const Change&) = delete;
  ~Change() {
    for (const auto& section : sections_) section->state = state_;
  }

  void finish(State state, Ledger& ledger) noexcept {
    state_ = state;
    for (Member* member : members) member->set_paused(state == State::paused);
    ledger.follow_pauses();
  }

  const MemberList members;

 private:
  const SectionList sections_;
  State state_;
};

// One call of `pause` or `resume`. It holds the device's lock, but not while it waits or copies.
class Operation {
 public:
  Operation(int device, const Region* region, const char* verb)
      : pools_(Pools::of(device)), region_(region), verb_(verb) {}

  std::size_t pause(bool keep, bool graphs_are_registered, bool only_checks) {
    if (region_ && region_->legacy_ipc)
      throw std::invalid_argument(refusal(
          "with legacy_ipc=True its memory comes from cudaMalloc, whose addresses cannot be kept. "
          "Use a region without it."));
    // A region that is still empty must refuse requests too.
    for (const auto& family : pools_.members.families())
      pools_.members.section_of(*family, region_);
    if (chosen(State::running).empty() && !held_by(pausable_in(chosen(State::paused)))) return 0;
    refuse_capture(device_);
    // A sent tensor that its receiver has dropped would be saved, and keep its region paused.
    if (const auto release = Recovery::release_tensors.load()) guard_.unlocked(release);
    wait_unlocked(device_.accessors);
    pools_.recovery.collect(guard_, true);
    pools_.recovery.take_back_spare_segments(guard_);
    const auto no_capture = keep_captures_out();

    std::size_t released = 0;
    SectionList sections = chosen(State::running);
    std::erase_if(sections, [&](const auto& section) {
      const bool goes_on = stays_running(*section);
      for (Member* member : section->members)
        if (goes_on || member->kind.from_malloc) released += member->trim();
      return goes_on;
    });
    for (Member* member : pausable_in(chosen(State::paused))) released += member->trim();

    std::vector<std::unique_ptr<HostCopy>> copies;
    Change change(std::move(sections), State::running);
    const MemberList& members = change.members;
    if (graphs_are_registered) refuse_graphs(members);
    std::vector<std::vector<Range>> needed;
    for (Member* member : members) {
      refuse_opened(needed.emplace_back(member->pausing.needed_ranges()));
      member->pool.dissolve_stitches();
    }
    if (only_checks) return released;
    released += held_by(members);
    const DeviceSet peers = device_.accessors;
    for (auto ranges = needed.begin(); Member* member : members) {
      copies.push_back(keep && !ranges->empty() ? make_copy(*member, *ranges) : nullptr);
      ++ranges;
    }
    guard_.unlocked([&] {
      wait_for_every_user(peers);  // for what was queued since the first wait
      for (const auto& copy : copies)
        if (copy) copy->start_saving();
    });
    for (auto ranges = needed.begin(); Member* member : members) {  // while the copies run
      member->pool.unmap_second_addresses();
      member->pausing.release_pages_outside(*ranges++);
    }
    guard_.unlocked([&] {
      for (const auto& copy : copies)
        if (copy) copy->wait();
    });

    release_pages(members, /*may_fail=*/true);
    for (auto copy = copies.begin(); Member* member : members)
      member->pausing.contents = std::move(*copy++);
    change.finish(State::paused, pools_.ledger);
    return released - held_by(members);
  }

  bool resume(CopyFate fate) {
    const auto paused = [&] { return pausable_in(chosen(State::paused)); };
    if (chosen(State::paused).empty()) return false;
    refuse_capture(device_);
    if (std::ranges::any_of(paused(), [](Member* m) { return bool(m->pausing.contents); }))
      wait_unlocked({});
    pools_.recovery.collect(guard_, false);
    Request request{needed_by(paused()), nullptr, Client::other};
    Shortage shortage{.request = request, .spills = true};
    // What had overflowed gets the host's pages again only if the GPU has none to spare.
    if (request.bytes != needed_by(paused(), false)) pools_.recovery.reclaim(guard_, shortage);
    try {
      try_to_resume(fate);
    } catch (const OutOfMemory&) {
      pools_.recovery.serve(guard_, shortage, [&] { try_to_resume(fate); });
    }
    return true;
  }

 private:
  SectionList chosen(State state) const {
    SectionList sections;
    const auto consider = [&](const std::shared_ptr<Section>& section) {
      if (section->state == state && (!region_ || section->region == region_) &&
          !std::ranges::count(sections, section))
        sections.push_back(section);
    };
    for (const auto& member : pools_.members.all()) consider(member->section);
    for (const auto& family : pools_.members.families())
      for (const auto& [_, section] : family->sections) consider(section);
    return sections;
  }

  // A pause of the whole pool leaves the regions that it can take nothing live from.
  bool stays_running(const Section& section) const noexcept {
    return !region_ && section.region && std::ranges::none_of(section.members, [](Member* member) {
      return !member->kind.from_malloc && member->pausing.needs_pages();
    });
  }

  std::string refusal(const std::string& cause) const {
    return std::string("rmm_ext cannot ") + verb_ +
           (region_ ? " region \"" + region_->name + '"' : " the pool") + " on GPU " +
           std::to_string(device_.index) + ": " + cause;
  }

  [[noreturn]] void throw_capturing(const Device& device) const {
    throw std::runtime_error(refusal("a CUDA graph is being captured on GPU " +
                                     std::to_string(device.index) + ". End the capture first."));
  }

  void refuse_capture(const Device& device) const {
    if (device.captures.any()) throw_capturing(device);
  }

  // It also keeps out any other pause or resume.
  std::unique_lock<std::mutex> keep_captures_out() {
    auto gate = guard_.unlocked([&] { return std::unique_lock(device_.captures.gate); });
    refuse_capture(device_);
    return gate;
  }

  void refuse_opened(const std::vector<Range>& needed) const {
    for (const openings::Opening& opening : openings::all()) {
      const auto range = std::ranges::upper_bound(needed, opening.address, {}, &Range::end);
      if (range == needed.end() || range->address >= opening.end()) continue;
      throw std::runtime_error(refusal(
          "another process" +
          (opening.process ? " (" + std::to_string(opening.process) + ")" : std::string()) +
          " has opened " + format_bytes(opening.bytes) +
          " of its pages. Have it delete the tensors that it was sent, or keep those in a region "
          "that is not paused."));
    }
  }

  void refuse_graphs(const MemberList& members) const {
    for (const auto& [_, pool] : pools_.ledger.private_pools.all())
      for (const auto& [_, segment] : pool->segments())
        if (pool->was_in_a_graph(segment) && std::ranges::count(members, segment.entry->backing))
          throw std::runtime_error(refusal(
              "the nccl2 backend has registered the memory of its CUDA graphs, and a captured "
              "collective would go on using the old pages. Start the job with "
              "NCCL_LOCAL_REGISTER=0."));
  }

  // Work on a peer may read our pages too.
  void wait_for_every_user(const DeviceSet& peers) const {
    for (int index = 0; index < max_devices; ++index) {
      if (index != device_.index && !(peers.test(index) && has_context(index))) continue;
      Device& user = Device::of(index);
      const auto no_capture = user.captures.exclude();
      if (!no_capture) throw_capturing(user);
      user.streams.synchronize();
    }
  }

  // Queued work can itself wait for another thread, as a receive does for a send, and that thread
  // may have to allocate first. So this comes before any request is refused.
  void wait_unlocked(const DeviceSet peers) {
    guard_.unlocked([&] { wait_for_every_user(peers); });
  }

  std::unique_ptr<HostCopy> make_copy(Member& member, const std::vector<Range>& ranges) {
    const std::vector<Range> blocks = live_blocks_of(member);
    const auto arranged = [&](std::unique_ptr<HostCopy> copy) {
      if (!copy) copy = std::make_unique<HostCopy>(device_.index);
      guard_.unlocked([&] { copy->arrange(ranges, blocks); });
      return copy;
    };
    const bool had_spare = bool(member.spare_copy);
    try {
      return arranged(std::move(member.spare_copy));
    } catch (const OutOfMemory&) {
      if (!guard_.unlocked(free_spare_copies) && !had_spare) throw;
    }
    return arranged(nullptr);
  }

  // Another process of the container may be about to pause, and need as much.
  CopyFate fate_of_copies(const MemberList& members, CopyFate wanted) {
    std::size_t bytes = 0;
    for (const Member* member : members)
      if (member->pausing.contents) bytes += member->pausing.contents->pinned_bytes();
    const bool is_short =
        bytes && wanted == CopyFate::reused && guard_.unlocked(HostLimit::read).room < bytes;
    return is_short ? CopyFate::freed : wanted;
  }

  void try_to_resume(CopyFate fate) {
    const auto no_capture = keep_captures_out();
    for (Member* member : pausable_in(chosen(State::paused))) member->trim();
    std::vector<std::unique_ptr<HostCopy>> copies;
    const ScopeExit unpin{[&] { guard_.unlocked([&] { copies.clear(); }); }};
    Change change(chosen(State::paused), State::paused);
    const MemberList& members = change.members;
    copies.reserve(members.size());
    fate = fate_of_copies(members, fate);
    const bool may_split_blocks = !(pools_.members.needs() & one_allocation);
    if (needed_by(members, false) > obtainable_memory(device_.index)) throw out_of_memory(members);
    try {
      for (Member* member : members)
        if (!member->pausing.start_resume(may_split_blocks)) throw_after_undoing(members);
      guard_.unlocked([&] {
        for (Member* member : members)
          if (member->pausing.contents) member->pausing.contents->wait();
      });
      for (Member* member : members) member->pausing.find_bare_gaps();
    } catch (...) {
      undo(members);
      throw;
    }
    for (Member* member : members) {
      member->pausing.finish_resume();
      std::unique_ptr<HostCopy> copy = std::move(member->pausing.contents);
      if (copy && fate != CopyFate::freed) {
        copy->is_retained = fate == CopyFate::retained;
        member->spare_copy = std::move(copy);
      } else {
        copies.push_back(std::move(copy));
      }
    }
    change.finish(State::running, pools_.ledger);
  }

  void undo(const MemberList& members) noexcept try {
    if (held_by(members)) device_.streams.synchronize();
    release_pages(members, false);
  } catch (const std::exception& error) {
    warn(error, "Paused pages stay allocated until the next trim.");
  }

  [[noreturn]] void throw_after_undoing(const MemberList& members) {
    undo(members);
    throw out_of_memory(members);
  }

  OutOfMemory out_of_memory(const MemberList& members) const {
    std::size_t allowed = unlimited;
    for (const Member* member : members)
      allowed = std::min(allowed, pools_.budget.room(member->family.get()));
    const std::size_t free = free_memory(device_.index);
    return OutOfMemory(refusal(
        "it needs " + format_bytes(needed_by(members)) + ", and " +
        (allowed < free ? "maximum_pool_size or the memory fraction leaves " + format_bytes(allowed)
                        : "the GPU has " + format_bytes(free) + " free") +
        ". It is still paused and has lost nothing. Free or pause other memory, and resume "
        "again."));
  }

  Pools& pools_;
  Device& device_ = pools_.device;
  const Region* const region_;
  const char* const verb_;
  Device::Guard guard_{device_};
};

}  // namespace

std::size_t pause(int device, const Region* region, bool keep, bool graphs_are_registered) {
  return Operation(device, region, "pause").pause(keep, graphs_are_registered, false);
}

void check_pause(int device, const Region* region, bool graphs_are_registered) {
  Operation(device, region, "pause").pause(false, graphs_are_registered, true);
}

bool resume(int device, const Region* region, CopyFate fate) {
  return Operation(device, region, "resume").resume(fate);
}

}  // namespace rmm_ext
