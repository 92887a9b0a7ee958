#include "pools/members/members.hpp"

#include "pools/members/overflow_pages.hpp"

namespace rmm_ext {

std::shared_ptr<Family> Members::add_family(const PoolOptions& options) {
  const auto family = std::make_shared<Family>();
  set_options(*family, options);
  families_.push_back(family);
  try {
    family->usual = &add(*family, {});
    add_initial_pages(*family);
  } catch (...) {
    replace(*family);
    throw;
  }
  return family;
}

void Members::set_options(Family& family, const PoolOptions& options) {
  if (options.overflow_bytes && !host_pages_) host_pages_ = probe_host_pages(device);
  family.options = options;
  family.maximum_bytes = options.maximum_bytes;
  // Addresses are finite.
  family.maximum_host_bytes = std::min(options.overflow_bytes, largest_request / 16);
  for (const auto& member : all_)
    if (member->family.get() == &family)
      member->pool.options = {.initial_bytes = initial_bytes_of(*member),
                              .cross_stream_reuse = options.cross_stream_reuse,
                              .move_pages = options.move_pages,
                              .holds_state = member->kind.region != nullptr};
}

std::size_t Members::initial_bytes_of(const Member& member) const noexcept {
  const bool is_first = member.kind == kind_for({0, nullptr, Client::other}, needs());
  return is_first ? member.family->options.initial_bytes : 0;
}

void Members::add_initial_pages(Family& family) {
  const std::size_t initial = family.options.initial_bytes;
  const std::size_t wanted = std::min(round_up(std::min(initial, largest_request), 2 * MiB),
                                      round_down(family.maximum_bytes, 2 * MiB));
  const std::size_t missing = round_down(excess(wanted, family.held.bytes), 2 * MiB);
  if (!missing || !family.usual->is_running()) return;
  if (pool_for(family, {0, nullptr, Client::other}).pool.add_idle_pages(missing)) return;
  const std::size_t available = std::min(budget.room(&family), obtainable_memory(device.index));
  throw OutOfMemory("initial_pool_size is " + format_bytes(initial) + ", but GPU " +
                    std::to_string(device.index) + " has " +
                    format_bytes(family.held.bytes + available) +
                    " available. Lower it, or leave it out: the pool grows as needed.");
}

void Members::replace(Family& family) noexcept {
  family.replaced = true;
  std::erase_if(families_, [&](const auto& other) { return other.get() == &family; });
  destroy_unused_later();
}

// During a capture, or if the host has no memory, they stay until the next call.
void Members::destroy_unused(int index) noexcept try {
  if (phase == Phase::process_ending) return;
  Members& members = of(index);
  Device& device = members.device;
  std::vector<std::shared_ptr<Member>> unused;
  Device::Guard guard(device);
  for (const auto& member : members.all_)
    if (member->family->replaced && !member->is_needed_by_torch()) unused.push_back(member);
  for (const auto& member : unused) {
    try {
      const bool idle = !member->pool.may_have_queued_work() || guard.unlocked([&] {
        const auto no_capture = device.captures.exclude();
        if (no_capture) device.streams.synchronize();
        return bool(no_capture);
      });
      if (!idle || device.captures.any()) return;
      if (member->section->state == Section::State::changing) continue;
      member->pausing.contents.reset();
      member->spare_copy.reset();
      member->pool.release_everything();
    } catch (const CudaError& error) {
      warn(error, "The pool's memory stays allocated until the process ends.");
    }
    member->leave_budget();
    std::erase(member->section->members, member.get());
    std::erase(members.all_, member);
  }
} catch (const std::bad_alloc&) {
}

const std::shared_ptr<Section>& Members::section_of(Family& family, const Region* region) {
  if (const auto found = family.sections.find(region); found != family.sections.end())
    return found->second;
  return family.sections.emplace(region, std::make_shared<Section>(region)).first->second;
}

[[gnu::noinline]] Member& Members::pool_of_kind(Family& family, PoolKind kind) {
  const Section& section = *section_of(family, kind.region);
  if (section.state != Section::State::running) throw_paused(kind.region, "allocate");
  kind.overflows &= family.maximum_host_bytes != 0;
  for (Member* member : section.members)
    if (member->kind == kind) return *member;
  return add(family, kind);
}

Member& Members::add(Family& family, PoolKind kind) {
  std::unique_ptr<PageSource> source;
  if (kind.from_malloc) {
    if (own_needs & copies_without_peers && !std::exchange(announced_malloc_, true))
      std::fprintf(
          stderr,
          "rmm_ext: a visible GPU has no peer access to GPU %d, and in this mode PyTorch "
          "could not copy the pool's pages to it. So PyTorch's memory there comes from "
          "cudaMalloc, and can fragment. Show each process only its own GPU to avoid that.\n",
          device.index);
    source = malloc_pages(device.index);
  } else if (kind.overflows) {
    source = overflow_pages(device, *host_pages_, budget, family, kind.layout);
  } else {
    source = device_pages(device.index, device.accessors);
  }
  const auto& section = section_of(family, kind.region);
  section->members.reserve(section->members.size() + 1);
  all_.push_back(std::make_shared<Member>(device, budget, family.shared_from_this(), section, kind,
                                          std::move(source)));
  section->members.push_back(all_.back().get());
  set_options(family, family.options);
  return *all_.back();
}

bool Members::is_in_use(const Member& member) const noexcept {
  for (const Client client : {Client::other, Client::torch})
    for (const bool is_segment : {false, true}) {
      const Request request{
          0, nullptr, client, {}, member.kind.region, member.kind.overflows, is_segment};
      if (kind_for(request, needs()) == member.kind) return true;
    }
  return false;
}

Member* Members::containing(const void* ptr) const noexcept {
  for (const auto& member : all_)
    if (member->pool.contains(ptr)) return member.get();
  return nullptr;
}

void Members::throw_paused(const Region* region, const char* deed) const {
  const std::string name = region ? '"' + region->name + '"' : "";
  throw std::runtime_error(std::string("rmm_ext cannot ") + deed + " on GPU " +
                           std::to_string(device.index) +
                           (region ? ": region " + name : ": the pool") +
                           " is paused. Call rmm_ext.resume(" + name + ") first.");
}

}  // namespace rmm_ext
