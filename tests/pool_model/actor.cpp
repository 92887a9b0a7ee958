#include "actor.hpp"

#include <rmm/error.hpp>
#include <thread>

namespace model {

using rmm_ext::Ledger;
using rmm_ext::round_up;

Actor::Actor(World& world, std::uint64_t seed)
    : world_(world), device_(world.own->index), random_(seed) {
  gpu = world_.own;
  progress_rarity_ = std::size_t{1} << below(8);
  {
    Locked locked;
    for (int i = 0; i < 3; ++i) own_streams_.push_back(gpu->timeline.create_stream(one_in(3)));
    capture_stream_ = gpu->timeline.create_stream();
  }
  if (one_in(2)) rmm_ext_declare_permanent_stream(device_, capture_stream_);
}

void Actor::act() {
  gpu = world_.own;
  if (world_.pauses && one_in(20)) return pause_or_resume();
  if (world_.crosses && one_in(20)) return cross_features();
  if (!moves_left_ && one_in(400)) plan_step();
  moves_left_ && !one_in(interruption_rarity_) ? continue_step() : act_at_random();
  Locked locked;
  ++tally->operations;
}

// A step that repeats, and wants rows larger than any of its gaps: what stitches are for.
void Actor::plan_step() {
  constexpr std::size_t MiB = rmm_ext::MiB;
  const std::size_t cap = (Locked(), world_.cap());
  if (cap < 256 * MiB) return;
  for (std::size_t count = (Locked(), world_.blocks.size()); count > 3; --count) free_block();
  if (one_in(2)) trim();

  const std::size_t gaps = 3 + below(4), gap = (cap / 2 + below(cap / 2)) / gaps;
  // Cut from one block, or the pool would keep the small ones apart.
  step_ = {{0, gaps * (gap + 3 * MiB)}, {0, 0}};
  for (std::size_t i = 0; i < gaps; ++i) step_.insert(step_.end(), {{i, gap}, {gaps + i, 2 * MiB}});
  for (std::size_t i = 0; i < gaps; ++i) step_.push_back({i, 0});
  for (std::size_t rows = 1 + below(one_in(3) ? 12 : 3); rows--;) {
    const std::size_t slot = 2 * gaps + rows;
    const std::size_t row_bytes = gap + below((gaps - 1) * gap);
    step_.push_back({slot, row_bytes});
    if (one_in(3)) step_.insert(step_.end(), {{0, MiB + below(8 * MiB)}, {0, 0}});
    if (!one_in(8)) step_.push_back({slot, 0});
    if (one_in(4)) step_.insert(step_.end(), {{slot, 0}, {slot, row_bytes}, {slot, 0}});
  }
  for (std::size_t slot = gaps; slot < 2 * gaps + 12; ++slot) step_.push_back({slot, 0});
  moves_left_ = step_.size() * (2 + below(5));
  interruption_rarity_ = 4 << below(5);
}

void Actor::continue_step() {
  const auto [slot, bytes] = step_[step_.size() - 1 - --moves_left_ % step_.size()];
  if (bytes) {
    slots_[slot] = allocate(bytes, usual_stream_, false);
  } else if (const auto use = std::exchange(slots_[slot], nullptr)) {
    free_block(use);
  } else if (one_in(4)) {
    if (one_in(4)) {
      usual_stream_ = some_stream();
    } else {
      make_progress();
    }
  }
}

void Actor::act_at_random() {
  // Programs have phases: they grow or shrink, and favour some sizes and one stream.
  if (one_in(150)) {
    allocate_percent_ = 25 + below(50);
    size_doublings_ = one_in(4) ? 12 : most_doublings();
    usual_size_ = some_size();
    usual_stream_ = some_stream();
  }
  const std::size_t dice = below(1000);
  if (dice < 740) {
    below(100) < allocate_percent_ ? allocate() : free_block();
  } else if (dice < 880) {
    world_.peer&& one_in(8) ? use_block_on_peer() : use_block();
  } else if (dice < 950) {
    if (one_in(progress_rarity_)) make_progress();
  } else if (dice < 965) {
    replace_stream();
  } else if (dice < 970) {
    trim();
  } else if (dice < 972) {
    export_block();
  } else if (dice < 974) {
    change_other_processes();
  } else if (capturing_) {
    end_capture();
  } else if (dice < 977) {
    if (world_.graphs) begin_capture();
  } else if (dice < 990) {
    replay_graph();
  } else {
    destroy_graph();
  }
}

void Actor::finish() {
  gpu = world_.own;
  if (capturing_) end_capture();
  while (!graphs_.empty()) destroy_graph();
  while (!mem_pools_.empty()) delete_mem_pool();
}

std::size_t Actor::most_doublings() {
  return std::max<std::size_t>(22, std::bit_width(gpu->capacity) - 11);
}

std::size_t Actor::some_size() {
  const std::size_t doublings = std::max(below(size_doublings_), below(size_doublings_));
  const std::size_t most = std::min(std::size_t{256} << doublings, gpu->capacity / 3);
  const std::size_t size = 1 + below(most);
  return one_in(8) ? round_up(size, granule / 2) + below(3) - 1 : size;  // around the thresholds
}

CUstream Actor::some_stream() {
  if (one_in(8)) return CU_STREAM_PER_THREAD;
  const auto& streams = one_in(3) ? own_streams_ : world_.lasting_streams;
  return streams[below(streams.size())];
}

void Actor::work_on(StreamId stream) {
  if (stream && !gpu->capturing.contains(stream)) gpu->timeline.enqueue(stream);
}

void Actor::allocate() {
  const std::size_t bytes = one_in(3) ? usual_size_ : some_size();
  const bool in_graph = capturing_ && !one_in(3);
  const CUstream stream = in_graph ? capture_stream_ : one_in(3) ? some_stream() : usual_stream_;
  // Each call on the long way to the host fails once, so only a request that insists gets there.
  const bool insists = world_.faults && gpu->overflow_bytes;
  do {
    observed.fault = false;
  } while (!allocate(bytes, stream, in_graph) && insists && observed.fault);
}

// Null if it was refused.
std::shared_ptr<Use> Actor::allocate(std::size_t bytes, CUstream stream, bool in_graph) {
  bool from_torch = one_in(2);
  Region& region = world_.regions()[region_];
  std::size_t held_before, host_before;
  {
    Locked locked;
    if (region.paused || region.changing) return nullptr;
    ++region.requests;
    held_before = gpu->memory.held_bytes();
    host_before = gpu->memory.host_bytes();
  }
  const auto scope = rmm_ext::RegionScope::enter(core_region(region_));
  // A MemPool knows a stream by its handle, as in PyTorch.
  const bool may_use_mem_pool = std::ranges::count(world_.lasting_streams, stream);
  const auto accepts = [id = std::this_thread::get_id()](CUstream) {
    return id == std::this_thread::get_id();
  };
  const bool in_mem_pool = from_torch && mem_pool_.second && may_use_mem_pool && attempt([&] {
                             rmm_ext_begin_route(device_, mem_pool_, accepts, false);
                           });
  const unsigned needs = rmm_ext::needs_of_libraries;
  const auto retries = [&] { return rmm_ext_get_statistics(device_).retries; };
  const std::int64_t retries_before = retries();
  void* ptr = nullptr;
  attempt([&] {
    try {
      ptr = from_torch ? rmm_ext::TorchResource::of(device_).allocate(bytes, stream)
                       : world_.resource->allocate(cuda::stream_ref{stream}, bytes);
      require(ptr, "an allocation returned null");
    } catch (const std::bad_alloc&) {
      judge_refusal(bytes);
    }
  });
  scope->leave();
  const bool was_retried = retries() > retries_before;
  if (in_mem_pool) {
    const Observed of_request = observed;
    attempt([&] {
      rmm_ext_end_route(device_, mem_pool_);
      rmm_ext_release_pool(device_, mem_pool_);
    });
    observed = of_request;
  }
  Locked locked;
  --region.requests;
  if ((observed.host_waited || observed.stream_waited) && world_.alone && world_.context_events &&
      !observed.fault && !world_.legacy_ipc && !world_.crosses)
    require(held_before + round_up(bytes, granule) > world_.cap(),
            "something waited although the pool could grow");
  if (!ptr) return nullptr;
  tally->blocks_in_mem_pools += in_mem_pool;
  require(!from_torch || was_retried || !gpu->memory.is_on_host(CUdeviceptr(ptr), bytes),
          "a block is on the host although nothing failed");
  judge_layout(ptr, bytes, needs, in_mem_pool || in_graph);
  judge_overflow(ptr, bytes, host_before);
  auto use = std::make_shared<Use>();
  use->region = &region;
  // A private pool goes on serving from segments of a pool that has since been replaced.
  for (auto& generation : world_.generations)
    if (gpu->memory.region_at(CUdeviceptr(ptr)) == &generation.regions[region_] && from_torch)
      use->region = &generation.regions[region_];
  use->stream = gpu->timeline.find(stream);
  if (in_graph) use->graph = graphs_.back().model;
  add_block({ptr, bytes, from_torch, stream, use, from_torch ? std::nullopt : world_.resource});
  return use;
}

// Graphs keep whole segments, which the model does not see, and nothing is moved in a capture.
void Actor::judge_refusal(std::size_t bytes) {
  Locked locked;
  ++tally->refusals;
  if (!world_.is_exact()) return;
  const std::size_t pinned = gpu->memory.pinned_bytes() + gpu->memory.pinned_bytes(true);
  require(pinned + round_up(bytes, granule) >
              world_.cap() + rmm_ext::round_down(gpu->overflow_bytes, granule),
          "a request was refused although it fits beside the pages of the live blocks");
  ++tally->justified_refusals;
}

void Actor::add_block(LiveBlock block) {
  const auto address = reinterpret_cast<std::uintptr_t>(block.ptr);
  narrate("%s gets %p, %#zx bytes, on %p (stream %lu)%s\n", block.from_torch ? "torch" : "library",
          block.ptr, block.bytes, block.stream, block.use->stream,
          block.use->graph ? " in a graph" : "");
  require(address % 512 == 0, "a block is not aligned to 512 bytes");
  const auto* below = last_under(world_.by_address, address + block.bytes);
  require(!below || below->first + below->second <= address, "two live blocks share an address");
  gpu->memory.claim(address, round_up(block.bytes, 512), block.use);
  work_on(block.use->stream);
  world_.by_address[address] = block.bytes;
  world_.live_bytes += round_up(block.bytes, 512);
  if (block.from_torch) world_.torch_bytes += round_up(block.bytes, 512);
  world_.graph_holders += block.use->graph != nullptr;
  world_.blocks.push_back(std::move(block));
  ++tally->allocations;
}

void Actor::free_block(const std::shared_ptr<Use>& which) {
  void* ptr;
  std::size_t bytes;
  bool from_torch;
  CUstream stream;
  std::optional<rmm_ext::PoolResource> resource;
  {
    Locked locked;
    auto& blocks = world_.blocks;
    if (blocks.empty()) return;
    const std::size_t among = one_in(2) ? blocks.size() : std::min<std::size_t>(blocks.size(), 6);
    const auto chosen =
        which ? std::ranges::find(blocks, which, &LiveBlock::use) : blocks.end() - 1 - below(among);
    if (chosen == blocks.end()) return;
    std::swap(*chosen, blocks.back());
    const LiveBlock block = std::move(blocks.back());
    blocks.pop_back();
    ptr = block.ptr;
    bytes = block.bytes;
    from_torch = block.from_torch;
    stream = block.stream;

    resource = block.resource;

    // RMM lets a block be handed to another stream, and wants the one that frees it to be alive.
    Use& use = *block.use;
    const bool is_alive =
        stream == CU_STREAM_PER_THREAD || std::ranges::count(world_.lasting_streams, stream) ||
        (std::ranges::count(own_streams_, stream) && gpu->timeline.find(stream) == use.stream);
    if (!from_torch && !use.graph && (one_in(4) || !is_alive)) {
      stream = some_stream();
      // The pool may not notice that a destroyed blocking stream's handle has a new owner.
      if (stream == block.stream && !is_alive && gpu->timeline.is_blocking(use.stream))
        stream = CU_STREAM_LEGACY;
      const StreamId heir = gpu->timeline.find(stream);
      gpu->timeline.wait(heir, gpu->timeline.after(use.stream));
      use.stream = heir;
      if (which && one_in(2)) usual_stream_ = stream;  // the step goes on there
    }
    if (one_in(2) && gpu->timeline.find(stream) == use.stream) work_on(use.stream);
    narrate("free %p on %p (stream %lu)\n", ptr, stream, use.stream);
    tally->frees_while_paused += use.region->paused;
    use.live = false;
    use.freed_at = gpu->timeline.now();
    use.queued_at_free = gpu->timeline.at_free_on(use.stream);
    if (use.peer) use.peer_freed_at = use.peer->now();
    world_.by_address.erase(reinterpret_cast<std::uintptr_t>(ptr));
    world_.live_bytes -= round_up(bytes, 512);
    if (from_torch) world_.torch_bytes -= round_up(bytes, 512);
    world_.graph_holders -= use.graph != nullptr;
  }
  require(attempt([&] {
            from_torch ? Ledger::deallocate(ptr, one_in(2) ? device_ : RMM_EXT_ANY_DEVICE)
                       : resource->deallocate(cuda::stream_ref{stream}, ptr, bytes);
          }),
          "a free failed");
  if (world_.generations.size() > 1) return;  // a replaced pool goes with its last tensor
  require(!observed.changed_mappings, "a free mapped or unmapped memory");
  require(!observed.host_waited || !world_.context_events, "a free made the host wait");
}

// Work on some stream, which may read any live block. Only sometimes does the program say so.
void Actor::use_block() {
  const CUstream stream = some_stream();
  // Without a fence for the whole device, a recorded stream has to outlive the block.
  const bool may_record = world_.context_events || !std::ranges::count(own_streams_, stream);
  std::optional<LiveBlock> block;
  {
    Locked locked;
    work_on(gpu->timeline.find(stream));
    if (one_in(4)) gpu->timeline.wait(gpu->timeline.find(some_stream()), checkpoint_);
    auto& blocks = world_.blocks;
    if (blocks.empty() || !may_record || one_in(2)) return;
    std::swap(blocks[below(blocks.size())], blocks.back());
    if (!blocks.back().from_torch) return;
    block = std::move(blocks.back());  // so that no other thread frees it meanwhile
    blocks.pop_back();
  }
  const int device = one_in(2) ? device_ : RMM_EXT_ANY_DEVICE;
  const bool recorded = attempt([&] { rmm_ext_record_stream(block->ptr, stream, device); });
  Locked locked;
  if (recorded) block->use->recorded.push_back(gpu->timeline.find(stream));
  tally->recorded_streams += recorded;
  world_.blocks.push_back(std::move(*block));
}

// A stream of the other GPU reads a tensor, and the program says so.
void Actor::use_block_on_peer() {
  World& peer = *world_.peer;
  const CUstream stream = peer.lasting_streams[below(peer.lasting_streams.size())];
  std::optional<LiveBlock> block;
  {
    Locked locked;
    auto& blocks = world_.blocks;
    if (blocks.empty() || !blocks.back().from_torch || blocks.back().use->peer) return;
    block = std::move(blocks.back());
    blocks.pop_back();
  }
  const bool recorded =
      attempt([&] { rmm_ext_record_stream(block->ptr, stream, peer.own->index); });
  Locked locked;
  if (recorded) {
    Timeline& timeline = peer.own->timeline;
    block->use->peer = &timeline;
    timeline.enqueue(block->use->peer_stream = timeline.find(stream));
    ++tally->streams_of_peers;
  }
  world_.blocks.push_back(std::move(*block));
}

// The GPU catches up with where some stream, or all of them, had got to a while ago.
void Actor::make_progress() {
  Locked locked;
  gpu->timeline.finish(checkpoint_);
  checkpoint_ = one_in(3) ? gpu->timeline.after_everything()
                          : gpu->timeline.after(gpu->timeline.find(some_stream()));
}

void Actor::replace_stream() {
  Locked locked;
  CUstream& stream = own_streams_[below(own_streams_.size())];
  const bool was_usual = stream == usual_stream_;
  const bool blocking = one_in(3);
  const CUstream early = one_in(3) ? gpu->timeline.create_stream(blocking) : nullptr;
  gpu->timeline.destroy_stream(stream);
  stream = early ? early : gpu->timeline.create_stream(blocking);
  if (was_usual) usual_stream_ = stream;
  ++tally->destroyed_streams;
}

void Actor::trim() {
  if (one_in(3)) {
    attempt(rmm_ext_empty_cache);
    return;
  }
  const auto held = [] { return Locked(), gpu->memory.held_bytes() + gpu->memory.host_bytes(); };
  const std::size_t held_before = held();
  std::size_t released = 0;
  if (!attempt([&] { released = world_.resource->trim(); })) return;
  Locked locked;
  ++tally->trims;
  if (!world_.alone || world_.crosses) return;
  require(released == held_before - held(), "trim misreported what it released");
  if (world_.is_exact())
    require(held() == gpu->memory.pinned_bytes() + gpu->memory.pinned_bytes(true),
            "trim left an idle page");
}

void Actor::export_block() {
  if (!world_.alone || world_.blocks.empty()) return;
  const LiveBlock& block = world_.blocks[below(world_.blocks.size())];
  if (block.use->region->paused) return;
  std::vector<rmm_ext::Page> pages;
  try {
    attempt([&] { pages = rmm_ext::Pools::of(device_).export_pages(block.ptr, block.bytes); });
  } catch (const std::runtime_error& error) {  // a fault made the pool give up exportable pages
    require(faults.started(), error.what());
  }
  for (const auto& page : pages) gpu->memory.mark_exported(page.handle);
}

void Actor::change_other_processes() {
  Locked locked;
  const std::size_t most = std::min(gpu->capacity - gpu->memory.held_bytes(), gpu->capacity / 2);
  gpu->others_bytes = rmm_ext::round_down(below(most + 1), granule);
}

// As PyTorch does it: synchronise, open a route to a new or a shared pool, then capture.
void Actor::begin_capture() {
  if (graphs_.empty() || one_in(2)) {
    Locked locked;
    graphs_.push_back({{std::uint64_t(++tally->captures), 0}, std::make_shared<Graph>()});
    ++world_.graph_holders;
  }
  if (one_in(2)) {
    {
      Locked locked;
      gpu->timeline.finish(gpu->timeline.after_everything());
    }
    attempt(rmm_ext_empty_cache);
  }
  const auto accepts = [wanted = capture_stream_](CUstream stream) { return stream == wanted; };
  while (!attempt([&] { rmm_ext_begin_route(device_, graphs_.back().pool, accepts, true); })) {
  }
  ++graphs_.back().users;
  capturing_ = true;
  Locked locked;
  gpu->capturing.insert(gpu->timeline.find(capture_stream_));
}

void Actor::end_capture() {
  {
    Locked locked;
    gpu->capturing.erase(gpu->timeline.find(capture_stream_));
  }
  require(attempt([&] { rmm_ext_end_route(device_, graphs_.back().pool); }),
          "a route did not close");
  capturing_ = false;
}

void Actor::replay_graph() {
  Locked locked;
  if (!graphs_.empty()) work_on(gpu->timeline.find(some_stream()));
}

void Actor::destroy_graph() {
  if (graphs_.empty()) return;
  std::swap(graphs_[below(graphs_.size())], graphs_.back());
  const rmm_ext_pool_id pool = graphs_.back().pool;
  if (--graphs_.back().users == 0) {
    Locked locked;
    *graphs_.back().model = {.alive = false, .died_at = gpu->timeline.now()};
    graphs_.pop_back();
    --world_.graph_holders;
  }
  require(attempt([&] { rmm_ext_release_pool(device_, pool); }), "a graph's pool was not released");
}

}  // namespace model
