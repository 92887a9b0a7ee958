// One thread of the program under test.
#pragma once

#include <array>
#include <optional>
#include <random>

#include "bindings/api.h"
#include "gpu.hpp"
#include "pools/regions/region_scope.hpp"
#include "resources/torch_resource.hpp"

namespace model {

struct LiveBlock {
  void* ptr;
  std::size_t bytes;
  bool from_torch;
  CUstream stream;
  std::shared_ptr<Use> use;
  std::optional<rmm_ext::PoolResource> resource;  // unless it is from PyTorch
};

// What one resource has given out.
struct Generation {
  std::shared_ptr<rmm_ext::Family> family;
  std::array<Region, 4> regions{};  // the first stands for none
};

// What the threads share on one GPU. The first part is fixed before they start; the rest needs
// `Locked`.
struct World {
  Gpu* own = nullptr;
  World* peer = nullptr;  // if the program uses two GPUs
  std::optional<rmm_ext::PoolResource> resource;
  bool alone = true;  // one thread, so the accounts can be checked after each operation
  bool context_events = true;
  bool listens = false;
  bool faults = false;
  bool graphs = true;       // while there are any, refusals and trims cannot be judged exactly
  bool pauses = false;      // uses regions, pauses and overflow
  bool legacy_ipc = false;  // uses the last region, whose memory is cached out of the model's sight
  bool crosses = false;     // uses MemPools, changes settings and replaces its pool
  std::vector<CUstream> lasting_streams;

  std::list<Generation> generations;  // the last is the resource's
  std::vector<LiveBlock> blocks;
  std::map<std::uintptr_t, std::size_t> by_address;
  std::size_t live_bytes = 0, torch_bytes = 0;
  std::size_t lost_reservations = 0;  // by pools that failed to start, and then to be torn down
  long graph_holders = 0;  // graphs that are alive, and live blocks that any graph allocated

  auto& regions() { return generations.back().regions; }
  void install(const rmm_ext::PoolResource& installed) {
    resource = installed;
    generations.push_back({installed.family().shared_from_this()});
  }
  // Then a block that one of its streams has read cannot come back.
  bool peer_is_capturing() const { return peer && !peer->own->capturing.empty(); }
  bool hides_memory() const { return graph_holders || legacy_ipc || crosses; }
  // Whether the model knows which pages the core could have had in the last call.
  bool is_exact() const {
    return alone && !observed.fault && !hides_memory() && !peer_is_capturing();
  }
  std::size_t cap() const {
    return rmm_ext::round_down(std::min(own->maximum_bytes, own->available_bytes()), granule);
  }
};

// Null for the first of a world's regions. Those of the other GPU have the same names.
const rmm_ext::Region* core_region(std::size_t index);

class Actor {
 public:
  Actor(World& world, std::uint64_t seed);

  void act();
  void finish();                                                 // ends its captures and graphs
  void free_block(const std::shared_ptr<Use>& which = nullptr);  // by default, any
  void resume(std::optional<std::size_t> region);                // by default, the whole pool

 private:
  struct OwnGraph {
    rmm_ext_pool_id pool;
    std::shared_ptr<Graph> model;
    int users = 0;
  };

  // One allocation of a step or, with no bytes, the free of what the slot holds.
  struct Move {
    std::size_t slot, bytes;
  };

  void act_at_random();
  void plan_step();
  void continue_step();
  void allocate();
  std::shared_ptr<Use> allocate(std::size_t bytes, CUstream stream, bool in_graph);
  void use_block();
  void use_block_on_peer();
  void make_progress();
  void replace_stream();
  void trim();
  void export_block();
  void change_other_processes();
  void begin_capture();
  void end_capture();
  void replay_graph();
  void destroy_graph();

  // In crossings.cpp.
  void cross_features();
  void add_mem_pool();
  void delete_mem_pool();
  void change_setting();
  void replace_pool();
  void judge_layout(const void* ptr, std::size_t bytes, unsigned needs, bool in_private_pool);

  // In pauses.cpp.
  void pause_or_resume();
  void pause(std::optional<std::size_t> region, bool keep);
  void check_that_trim_takes_leftovers();
  void allocate_while_paused();
  void check_that_host_pages_go_back();
  void judge_overflow(const void* ptr, std::size_t bytes, std::size_t host_bytes_before);
  std::vector<Region*> begin_change(std::optional<std::size_t> region);

  // Runs a call to the core. False if it failed, which it may only for an injected fault.
  template <class Call>
  bool attempt(Call call);
  void judge_refusal(std::size_t bytes);
  void add_block(LiveBlock block);
  void work_on(StreamId stream);

  bool one_in(std::size_t count) { return below(count) == 0; }
  std::size_t below(std::size_t count) { return random_() % count; }
  static std::size_t most_doublings();
  std::size_t some_size();
  CUstream some_stream();

  World& world_;
  const int device_;
  std::mt19937_64 random_;
  std::vector<CUstream> own_streams_;  // which it may destroy
  CUstream capture_stream_, usual_stream_ = nullptr;
  std::vector<OwnGraph> graphs_;
  std::vector<rmm_ext_pool_id> mem_pools_;
  rmm_ext_pool_id mem_pool_{};  // in which it allocates, if any
  bool capturing_ = false;      // the last of `graphs_`
  std::size_t allocate_percent_ = 50, size_doublings_ = most_doublings(), usual_size_ = 512;
  std::size_t progress_rarity_;
  std::size_t region_ = 0;  // in which it allocates
  Clock checkpoint_;
  std::vector<Move> step_;
  std::map<std::size_t, std::shared_ptr<Use>> slots_;
  std::size_t moves_left_ = 0, interruption_rarity_ = 1;
};

template <class Call>
bool Actor::attempt(Call call) {
  bool succeeded = false;
  try {
    in_core(call);
    succeeded = true;
  } catch (const rmm_ext::CudaError& error) {
    require(observed.fault, error.what());
  } catch (const std::bad_alloc& error) {
    require(observed.fault, error.what());
  }
  require(thread_state_restored(), "a call left a context pushed or the capture mode changed");
  return succeeded;
}

}  // namespace model
