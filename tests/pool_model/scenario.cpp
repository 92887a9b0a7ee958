#include "scenario.hpp"

#include <rmm/mr/per_device_resource.hpp>
#include <thread>

#include "actor.hpp"
#include "pools/pausing/host_limit.hpp"

namespace model {
namespace {

using rmm_ext::MiB;

// Each place in the core fails only once, so this ends.
template <class Call>
void until_it_works(Call call) {
  for (;;) {
    try {
      return in_core(call);
    } catch (const std::exception& error) {
      require(observed.fault, error.what());
      require(thread_state_restored(), "a failed call left a context pushed");
    }
  }
}

rmm_ext::PoolOptions choose_options(std::mt19937_64& random, bool pauses) {
  rmm_ext::PoolOptions options;
  if (random() % 2) options.maximum_bytes = gpu->capacity / 4 + random() % (gpu->capacity / 2);
  if (random() % 4 == 0) options.initial_bytes = random() % (gpu->capacity / 4);
  options.cross_stream_reuse = random() % 8;
  options.move_pages = random() % 8;
  if (pauses && random() % 2) options.overflow_bytes = granule + random() % gpu->capacity;
  gpu->maximum_bytes = options.maximum_bytes;
  gpu->overflow_bytes = options.overflow_bytes;
  return options;
}

// No other thread may be running.
void check_accounts(World& world, bool thoroughly) {
  gpu = world.own;
  rmm_ext::Pools& pools = rmm_ext::Pools::of(gpu->index);
  const rmm_ext::Budget& budget = pools.budget;
  const rmm_ext::FamilyStats stats = world.resource->glance();
  const bool is_only_pool = world.generations.size() == 1;
  require(budget.host_bytes == gpu->memory.host_bytes(), "overflow differs from the driver's");
  require(budget.held.current() == gpu->memory.held_bytes(), "held bytes differ from the driver's");
  require(world.resource->family().options.move_pages || !gpu->memory.moves(),
          "a page moved against the options");
  if (is_only_pool) {
    require(stats.held_bytes == budget.held.current() && stats.overflow_bytes == budget.host_bytes,
            "the resource's bytes differ from the driver's");
    require(abandoned_copies || stats.host_copy_bytes == gpu->host.pinned_bytes(),
            "a copy stayed on the host that the accounts do not show");
    require(stats.live_bytes >= world.live_bytes, "live bytes are missing from the accounts");
    require(stats.stream_waits == std::uint64_t(gpu->stream_waits), "stream waits are miscounted");
  }

  const bool is_paused = std::ranges::any_of(pools.members.all(), &rmm_ext::Member::is_paused);
  const std::size_t active = budget.torch.active_bytes.current();
  if (world.listens) {
    require(
        gpu->announced_mapped_bytes == std::int64_t(budget.held.current() + budget.host_bytes) &&
            (is_paused || gpu->announced_live_bytes == std::int64_t(active + budget.other_bytes)),
        "the events do not add up to the accounts");
  }
  if (!thoroughly) return;
  std::size_t resident[2] = {};  // of other libraries, and of PyTorch
  for (const LiveBlock& block : world.blocks)
    if (!block.use->region->paused || gpu->memory.is_from_malloc(CUdeviceptr(block.ptr)))
      resident[block.from_torch] += rmm_ext::round_up(block.bytes, 512);
  require(budget.other_bytes == resident[false], "other libraries' bytes are miscounted");
  require(budget.torch.allocated_bytes.current() == resident[true] && active >= resident[true] &&
              budget.torch_bytes >= active &&
              budget.torch_bytes <= budget.held.current() + budget.host_bytes,
          "PyTorch's bytes are miscounted");
  for (const auto& member : pools.members.all()) {
    member->pool.check_invariants();
    require(member->family->held.bytes <= member->family->maximum_bytes,
            "the maximum was exceeded");
    std::size_t listed = 0;
    for (const rmm_ext::Block& block : member->blocks()) listed += block.bytes;
    require(listed == member->held_bytes() || member->is_paused(),
            "a snapshot's blocks differ from the held bytes");
  }
  if (world.hides_memory()) return;  // their segments count as live
  until_it_works([] { rmm_ext_collect(gpu->index, false); });
  rmm_ext_usage usage;
  rmm_ext_get_usage(gpu->index, &usage);
  if (usage.torch_bytes == world.torch_bytes && !is_paused)
    require(world.resource->glance().live_bytes == world.live_bytes, "live bytes do not add up");
}

// Hangs if the device's lock is held.
void take_the_lock(int device) {
  rmm_ext_usage usage;
  rmm_ext_get_usage(device, &usage);
}

void count_event(const rmm_ext::Event& event) noexcept {
  using enum rmm_ext::Event::Kind;
  take_the_lock(event.device);
  Locked locked;
  ++tally->events;
  const auto bytes = std::int64_t(event.request.bytes);
  const auto sign = [&](auto up, auto down) { return (event.kind == up) - (event.kind == down); };
  gpus[event.device]->announced_live_bytes += sign(allocated, freed) * bytes;
  gpus[event.device]->announced_mapped_bytes += sign(page_mapped, page_unmapped) * bytes;
}

void act(std::list<World>& worlds, std::uint64_t seed, long operations) {
  std::mt19937_64 random(seed);
  std::deque<Actor> actors;
  for (World& world : worlds) actors.emplace_back(world, random());
  std::size_t turn = 0;
  for (current_operation = 0; current_operation < operations; ++current_operation) {
    if (random() % 32 == 0) turn = random() % actors.size();
    actors[turn].act();
    const bool thoroughly = observed.fault || current_operation % 64 == 0;
    for (World& world : worlds)
      if (world.alone) check_accounts(world, thoroughly);
  }
  for (Actor& actor : actors) actor.finish();
}

void check_that_nothing_is_lost(World& world) {
  Actor cleaner(world, 0);
  while (!world.blocks.empty()) cleaner.free_block();
  for (bool faultless = false; !faultless; faultless = !observed.fault)
    until_it_works([&] { rmm_ext::Pools::of(gpu->index).trim(); });
  check_accounts(world, true);
  require(world.resource->glance().live_bytes == 0, "a freed block never came back");
  require(!gpu->memory.held_bytes() && !gpu->memory.host_bytes(),
          "pages were left after the last trim");
  require(!gpu->host.has_copy(), "a copy of no live block stayed on the host");
  while (world.regions()[0].paused) cleaner.resume({});

  // Replace the pool under one last tensor, and free that with work still queued on it.
  gpu->others_bytes = 0;
  until_it_works([] { rmm_ext_set_limit(gpu->index, SIZE_MAX); });
  void* ptr;
  until_it_works([&] { ptr = rmm_ext::TorchResource::of(gpu->index).allocate(MiB, nullptr); });
  auto use = std::make_shared<Use>(Use{.stream = Timeline::legacy, .region = &world.regions()[0]});
  gpu->memory.claim(CUdeviceptr(ptr), MiB, use);
  gpu->timeline.enqueue(Timeline::legacy);
  use->live = false;
  use->queued_at_free = gpu->timeline.after_everything();
  gpu->in_teardown = true;
  gpu->while_host_waits = [] { take_the_lock(gpu->index); };
  const auto driver_failures = [] { return faults.count() - tally->host_faults; };
  const long failures_before = driver_failures();
  world.resource.reset();
  rmm::mr::reset_per_device_resource(rmm::cuda_device_id{gpu->index});
  const auto has_pages = [] { return gpu->memory.held_bytes() || gpu->memory.host_bytes(); };
  require(has_pages(), "a replaced pool went while it had a tensor");
  in_core([&] { rmm_ext::Ledger::deallocate(ptr, gpu->index); });
  while (observed.fault) until_it_works([] { rmm_ext_collect(gpu->index, false); });
  require((!has_pages() && gpu->memory.reservations() == world.lost_reservations) ||
              driver_failures() > failures_before,
          "a destroyed pool left pages or addresses");
}

void start(World& world, std::mt19937_64& random) {
  gpu = world.own;
  const rmm_ext::PoolOptions options = choose_options(random, world.pauses);
  until_it_works([&] {
    rmm_ext_collect(gpu->index, false);
    world.lost_reservations = gpu->memory.reservations();
    world.resource.emplace(gpu->index, options);
  });
  rmm::mr::set_per_device_resource(rmm::cuda_device_id{gpu->index}, *world.resource);
  world.install(rmm_ext::PoolResource(*world.resource));
  if (world.crosses) gpu->maximum_bytes = SIZE_MAX;  // each resource has its own
  world.lasting_streams = {nullptr, CU_STREAM_LEGACY};
  for (int i = 0; i < 3; ++i) {
    world.lasting_streams.push_back(gpu->timeline.create_stream());
    if (!i) continue;
    rmm_ext_declare_permanent_stream(gpu->index, world.lasting_streams.back());
    gpu->timeline.declare_permanent(world.lasting_streams.back());
  }
}

}  // namespace

void run(const Plan& plan) {
  current_seed = plan.seed;
  std::mt19937_64 random(plan.seed);
  const bool context_events = random() % 8;  // drivers before CUDA 12.5 lack them
  const bool listens = random() % 4 == 0;
  std::list<World> worlds(random() % 3 ? 1 : 2);
  for (int index = 0; World& world : worlds) {
    world.own = gpus[index];
    if (worlds.size() > 1) world.peer = index++ ? &worlds.front() : &worlds.back();
    world.alone = plan.threads == 1;
    world.context_events = context_events;
    world.listens = listens && !plan.faults;  // an event is lost if the host has no room for it
    world.graphs = random() % 2;
    world.faults = plan.faults;
    world.pauses = plan.pauses;
    world.crosses = plan.crosses;
    world.legacy_ipc = plan.pauses && random() % 6 == 0;
  }

  static rmm_ext::Driver table = model_driver(context_events);
  require(plan.mutation.empty() || mutate(table, plan.mutation), "there is no such mutation");
  rmm_ext::use_driver(table);
  if (listens) rmm_ext::add_listener(count_event);
  for (Gpu* each : gpus) {
    // Pages differ in size only from 8 GiB up.
    constexpr int doublings[] = {0, 1, 2, 3, 4, 5, 6, 8, 10};
    each->capacity = (64 * MiB) << doublings[random() % std::size(doublings)];
    rmm_ext::TorchResource::of(each->index);
  }
  core_region(0);                           // names them all
  rmm_ext::rmm_ext_proc_self = "/nowhere";  // the model has no container
  if (plan.faults) count_warnings_of_abandoned_copies();
  if (plan.faults) faults.start(plan.seed);
  for (World& world : worlds) start(world, random);

  // Two shifts, so that blocks outlive their threads and those threads' own streams.
  for (int shift = 0; shift < 2; ++shift) {
    std::vector<std::jthread> threads;
    for (int i = 0; i < plan.threads; ++i)
      threads.emplace_back(act, std::ref(worlds), random(), plan.operations / 2 / plan.threads);
    threads.clear();
    for (World& world : worlds) check_accounts(world, true);
  }
  for (World& world : worlds) {
    tally->page_moves += world.own->memory.moves();
    tally->page_returns += world.own->memory.returns();
    check_that_nothing_is_lost(world);
  }
}

}  // namespace model
