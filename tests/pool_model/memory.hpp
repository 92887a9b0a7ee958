// The model GPU's memory, and who last used each physical byte. The rules of safety are here.
#pragma once

#include <memory>
#include <utility>

#include "timeline.hpp"

namespace model {

inline constexpr std::size_t granule = 2 << 20;

// The entry with the highest key under `limit`, or null.
template <class Map>
auto* last_under(Map& map, typename Map::key_type limit) {
  const auto next = map.lower_bound(limit);
  return next == map.begin() ? nullptr : &*std::prev(next);
}

struct Graph {
  bool alive = true;
  Time died_at = 0;
};

// A region on one GPU; or the memory that is in none.
struct Region {
  bool paused = false, kept = false;
  bool changing = false;  // a pause or a resume is under way
  Time changing_since = 0;
  int requests = 0;  // under way, until the model has their blocks
};

// A block's claim on its bytes, which outlasts its free for as long as work may be queued.
struct Use {
  bool live = true;
  StreamId stream = 0;  // once freed: the one that may reuse the bytes without waiting
  Time freed_at = 0;
  Clock queued_at_free;
  std::vector<StreamId> recorded;  // even that one must wait for these
  std::shared_ptr<Graph> graph;    // if it was allocated in a capture
  const Region* region = nullptr;
  const Timeline* peer = nullptr;  // another GPU, if one of its streams was recorded
  StreamId peer_stream = 0;
  Time peer_freed_at = 0;

  bool wanted_by_graph() const { return graph && graph->alive; }
  bool wanted() const { return live || wanted_by_graph(); }
  Time replayed_until() const { return graph ? graph->died_at : 0; }  // on any stream
};

class Memory {
 public:
  using Handle = CUmemGenericAllocationHandle;

  Memory(const Timeline& timeline, int device)
      : timeline_(timeline),
        next_address_(CUdeviceptr(1 + 1000 * device) << 40),
        last_handle_(Handle(device) << 32) {}

  CUdeviceptr reserve(std::size_t bytes);
  void free_addresses(CUdeviceptr address, std::size_t bytes);
  Handle create(std::size_t bytes, bool on_host);
  void release(Handle handle);
  void map(CUdeviceptr address, std::size_t bytes, Handle handle);
  void allow(CUdeviceptr address, std::size_t bytes);
  void let_cpu_in(CUdeviceptr mapping);
  void unmap(CUdeviceptr address, std::size_t bytes);
  CUdeviceptr allocate(std::size_t bytes);  // as cudaMalloc does
  void free(CUdeviceptr address);
  void mark_exported(Handle handle) { pages_.at(handle).exported = true; }
  std::vector<CUdeviceptr> addresses_of(Handle handle) const;

  // Checks that `use.stream` may have these bytes now.
  void claim(CUdeviceptr address, std::size_t bytes, const std::shared_ptr<Use>& use);

  // A copy that was queued at that time reads or writes these bytes.
  void copy(CUdeviceptr address, std::size_t bytes, Time time, bool restores);
  void check_resumed(const Region& region) const;
  // These two leave out what came from cudaMalloc.
  bool has_page_of(const Region& region) const;
  bool has_block_of(const Region& region) const;
  std::size_t homeless_bytes(const Region& region) const;  // in granules, of its unmapped blocks

  std::size_t held_bytes() const { return held_bytes_; }  // of the GPU's own memory
  std::size_t host_bytes() const { return host_bytes_; }
  bool is_on_host(CUdeviceptr address, std::size_t bytes) const;  // any of them
  bool is_in_one_page(CUdeviceptr address, std::size_t bytes) const;
  bool is_from_malloc(CUdeviceptr address) const;
  const Region* region_at(CUdeviceptr address) const;  // null if its page has served none
  // Of the pages that a live block or graph has any part of.
  std::size_t pinned_bytes(bool on_host = false) const;
  std::size_t reservations() const { return ranges_.size(); }
  long moves() const { return moves_; }
  long returns() const { return returns_; }  // of a page to an address that it had left

 private:
  struct Piece {
    std::size_t end;
    std::shared_ptr<Use> use;
    CUdeviceptr through;  // the mapping
  };
  struct Page {
    std::size_t bytes;
    bool on_host = false;
    const Region* region = nullptr;  // once it has had a block
    int mappings = 0;
    bool released = false, exported = false, from_malloc = false;
    CUdeviceptr used_through = 0;
    std::map<std::size_t, Piece> pieces{};  // by offset
  };
  struct Mapping {
    Handle handle;
    std::size_t bytes;
    bool accessible = false, used = false;
    Time copied_at = 0;
    std::size_t restored_bytes = 0;
    // Of the uses that later ones have replaced: on any stream, and on certain ones.
    Time used_until = 0;
    Clock queued{};
    bool cpu_is_in = false;

    void add(const Use& use);
  };

  bool is_over(const Use& use, StreamId later) const;
  void check_reuse(const Use& before, const Use& next) const;
  void claim_in_page(CUdeviceptr mapping, std::size_t start, std::size_t end,
                     const std::shared_ptr<Use>& use);
  void adopt_homeless(CUdeviceptr mapping);
  void forget_if_unused(Handle handle);

  const Timeline& timeline_;
  CUdeviceptr next_address_;
  Handle last_handle_;
  std::size_t held_bytes_ = 0, host_bytes_ = 0;
  std::vector<Handle> spare_handles_;
  long moves_ = 0, returns_ = 0;
  std::map<CUdeviceptr, std::size_t> ranges_;
  std::map<Handle, Page> pages_;
  std::map<CUdeviceptr, Mapping> mappings_;
  std::map<CUdeviceptr, Piece> homeless_;  // what a pause has unmapped; `end` is an address
};

}  // namespace model
