// What an actor does with regions, pauses and overflow, and what it expects of them.
#include "pools/pause.hpp"

#include "actor.hpp"
#include "pools/pausing/openings.hpp"

namespace model {
namespace {

std::size_t all_pages() { return gpu->memory.held_bytes() + gpu->memory.host_bytes(); }

std::size_t homeless_bytes(const std::vector<Region*>& regions) {
  std::size_t bytes = 0;
  for (const Region* region : regions) bytes += gpu->memory.homeless_bytes(*region);
  return bytes;
}

std::set<const Region*> paused_in_core(const World& world) {
  std::set<const Region*> paused;
  const rmm_ext::Device::Guard guard(rmm_ext::Device::of(world.own->index));
  for (const auto& [family, regions] : world.generations)
    for (std::size_t index = 0; index < regions.size(); ++index) {
      const auto section = family->sections.find(core_region(index));
      if (section != family->sections.end() &&
          section->second->state == rmm_ext::Section::State::paused)
        paused.insert(&regions[index]);
    }
  return paused;
}

// Whether the call was refused in words that name the cause.
bool is_refused(std::string_view cause, auto call) {
  try {
    call();
    return false;
  } catch (const rmm_ext::CudaError&) {
    throw;
  } catch (const std::runtime_error& error) {
    require(std::string_view(error.what()).find(cause) != cause.npos, error.what());
    return true;
  }
}

}  // namespace

const rmm_ext::Region* core_region(std::size_t index) {
  using Core = rmm_ext::Region;
  static const Core* const named[] = {nullptr, &Core::named("one", false),
                                      &Core::named("two", false), &Core::named("plain", true)};
  return named[index];
}

void Actor::pause_or_resume() {
  const std::size_t dice = below(20);
  const std::optional<std::size_t> region = one_in(3) ? std::nullopt : std::optional(1 + below(2));
  // Each call fails once, so only those who insist reach the last ones.
  const auto insist = [&, insists = world_.faults && one_in(2)](auto call) {
    do {
      observed.fault = false;
      call();
    } while (insists && observed.fault);
  };
  if (dice < 7) {
    region_ = below(3 + world_.legacy_ipc);
  } else if (dice < 10) {
    insist([&, keep = !one_in(3)] { pause(region, keep), check_that_trim_takes_leftovers(); });
  } else if (dice < 18) {
    insist([&] { resume(region), check_that_trim_takes_leftovers(); });
  } else if (world_.alone) {
    dice < 19 ? allocate_while_paused() : check_that_host_pages_go_back();
  }
  Locked locked;
  ++tally->operations;
}

// None if another thread is allocating in one of them or changing it, which no program may race.
std::vector<Region*> Actor::begin_change(std::optional<std::size_t> index) {
  Locked locked;
  const auto& all = world_.regions();
  const auto is_busy = [](const Region& region) { return region.requests || region.changing; };
  if (index ? is_busy(all[*index]) : std::ranges::any_of(all, is_busy)) return {};
  std::vector<Region*> regions;
  for (Generation& generation : world_.generations)
    for (std::size_t each = 0; each + 1 < all.size(); ++each) {
      if (each != index.value_or(each)) continue;
      Region& region = *regions.emplace_back(&generation.regions[each]);
      region.changing = true;
      region.changing_since = gpu->timeline.now();
    }
  return regions;
}

void Actor::pause(std::optional<std::size_t> index, bool keep) {
  const std::vector<Region*> regions = begin_change(index);
  if (regions.empty()) return;
  std::optional<rmm_ext::openings::Opening> opened;
  std::size_t pages_before, copies_before, homeless_before;
  {
    Locked locked;
    narrate("pause region %zd, keep=%d\n", index.value_or(-1), keep);
    pages_before = all_pages();
    copies_before = gpu->host.pinned_bytes();
    homeless_before = homeless_bytes(regions);
    if (world_.alone && !world_.blocks.empty() && one_in(8)) {
      const LiveBlock& block = world_.blocks[below(world_.blocks.size())];
      if (!block.use->region->paused && std::ranges::count(regions, block.use->region) &&
          !gpu->memory.is_from_malloc(CUdeviceptr(block.ptr)))
        rmm_ext::openings::add(*(opened = {{std::uintptr_t(block.ptr), block.bytes}, 0}));
    }
  }
  std::size_t returned = 0;
  bool refused = false;
  const bool answered = attempt([&] {
    refused = is_refused("cannot pause", [&] {
      returned = rmm_ext::pause(device_, index ? core_region(*index) : nullptr, keep);
    });
  });
  if (opened) rmm_ext::openings::remove(*opened);
  const std::set<const Region*> paused = paused_in_core(world_);

  Locked locked;
  for (Region* region : regions) region->changing = false;
  if (!answered || refused) {
    tally->refused_pauses += refused;
    require(!refused || opened || !world_.alone || capturing_ || world_.peer_is_capturing(),
            "a pause was refused for no reason");
    require(homeless_bytes(regions) <= homeless_before, "a pause that failed unmapped a block");
    return;
  }
  require(!opened, "pages that another process has opened were paused");
  for (Region* region : regions) {
    // A pause of the whole pool passes over a region that has nothing live.
    if (!std::exchange(region->paused, paused.contains(region))) region->kept = keep;
    require(observed.fault || !gpu->memory.has_page_of(*region) ||
                (!region->paused && world_.hides_memory()),
            "a pause left a page");
    require(region->paused || !gpu->memory.has_block_of(*region), "a pause left a block running");
  }
  ++tally->pauses;
  if (!world_.is_exact()) return;
  require(returned <= pages_before - all_pages(), "a pause reported more than it gave back");
  require(index || (returned == pages_before && !all_pages()), "a pause left or miscounted a page");
  require(gpu->host.pinned_bytes() <= copies_before + homeless_bytes(regions) - homeless_before,
          "a pause copied pages that hold no live byte");
}

void Actor::resume(std::optional<std::size_t> index) {
  const std::vector<Region*> regions = begin_change(index);
  if (regions.empty()) return;
  narrate("resume region %zd\n", index.value_or(-1));
  bool refused = false, is_full = false;
  const bool answered = attempt([&] {
    try {
      refused = is_refused("being captured", [&] {
        rmm_ext::resume(device_, index ? core_region(*index) : nullptr);
      });
    } catch (const rmm_ext::OutOfMemory&) {
      is_full = true;
    }
  });

  Locked locked;
  for (Region* region : regions) region->changing = false;
  if (answered && !refused && !is_full) {
    if (world_.alone) gpu->host.forget_contents_used_since(regions.front()->changing_since);
    for (Region* region : regions) {
      if (!std::exchange(region->paused, false)) continue;
      gpu->memory.check_resumed(*region);
      ++tally->resumes;
    }
    return;
  }
  tally->refused_resumes += is_full;
  require(!refused || !world_.alone || capturing_, "a resume was refused for no reason");
  for (const Region* region : regions)
    require(!region->paused || observed.fault || !world_.alone || !gpu->memory.has_page_of(*region),
            "a resume that failed kept pages");
  if (is_full && world_.is_exact())
    require(gpu->memory.pinned_bytes() + homeless_bytes(regions) > world_.cap(),
            "a resume was refused although it fits beside the pages of the live blocks");
}

// Giving pages back can itself fail, in a pause or in the undoing of a resume.
void Actor::check_that_trim_takes_leftovers() {
  const auto has_left_pages = [&] {
    Locked locked;
    return std::ranges::any_of(world_.regions(), [](const Region& region) {
      return region.paused && gpu->memory.has_page_of(region);
    });
  };
  if (!observed.fault || !world_.alone || capturing_ || !has_left_pages()) return;
  do {
    observed.fault = false;
    attempt([&] { world_.resource->trim(); });
  } while (observed.fault);
  require(!has_left_pages(), "trim left a page of a paused region");
  observed.fault = true;  // that of the pause or the resume
}

void Actor::allocate_while_paused() {
  const std::size_t index = below(3), bytes = some_size();
  if (!world_.regions()[index].paused) return;
  const bool from_torch = one_in(2);
  const CUstream stream = capturing_ ? capture_stream_ : some_stream();
  const auto scope = rmm_ext::RegionScope::enter(core_region(index));
  attempt([&] {
    require(is_refused("is paused",
                       [&] {
                         from_torch ? rmm_ext::TorchResource::of(device_).allocate(bytes, stream)
                                    : world_.resource->allocate(cuda::stream_ref{stream}, bytes);
                       }),
            "a paused region gave out memory");
  });
  scope->leave();
}

// Before the block is claimed.
void Actor::judge_overflow(const void* ptr, std::size_t bytes, std::size_t host_bytes_before) {
  const Memory& memory = gpu->memory;
  if (!memory.is_on_host(CUdeviceptr(ptr), bytes)) return;
  ++tally->blocks_on_host;
  if (!world_.is_exact() || capturing_) return;
  require(memory.pinned_bytes() + rmm_ext::round_up(bytes, granule) > world_.cap(),
          "a block is on the host although it fits the GPU");
  require(memory.host_bytes() <= host_bytes_before || memory.held_bytes() == world_.cap(),
          "overflow took host memory while the GPU had some");
  require(memory.host_bytes() <= host_bytes_before ||
              memory.held_bytes() <= memory.pinned_bytes() + bytes + rmm_ext::policy::usual_page,
          "overflow took host memory while the GPU's lay idle");
}

// With no trim: reading the statistics is enough, once the GPU has caught up.
void Actor::check_that_host_pages_go_back() {
  gpu->timeline.finish(gpu->timeline.after_everything());
  if (world_.peer) world_.peer->own->timeline.finish(world_.peer->own->timeline.after_everything());
  // An old driver cannot tell when a stream that has been destroyed is done.
  if (attempt([&] { world_.resource->stats(); }) && world_.is_exact() && world_.context_events)
    require(gpu->memory.host_bytes() == gpu->memory.pinned_bytes(true),
            "idle pages stayed on the host");
}

}  // namespace model
