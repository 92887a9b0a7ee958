#include "pool/blocks/lanes.hpp"

#include "base/errors.hpp"

namespace rmm_ext {

Lanes::Lanes(Streams& streams, const Captures& captures, Fences& fences)
    : streams_(streams), captures_(captures), fences_(fences) {
  default_.permanent = default_.always_covered = unowned_.permanent = true;
  unowned_.role = Lane::Role::unowned;
}

Lane& Lanes::identify(CUstream stream, PoolId graph) {
  // First, because asking a capturing stream for its id invalidates the capture.
  if (streams_.is_capturing(stream)) return of_capture(stream, graph);
  if (Lane* lane = permanent_.find(stream)) return *lane;

  const std::size_t lanes_before = all_.size();
  Lane& lane = find_or_add(Lane::Role::stream, {}, streams_.id_of(stream));
  if (streams_.is_permanent(stream)) {
    permanent_.reserve();
    permanent_.insert(stream, &lane);
    lane.permanent = lane.always_covered = true;
  } else if (all_.size() > lanes_before) {
    lane.always_covered = streams_.is_blocking(stream);
    if (lane.always_covered) {
      lane.blocking_handle = stream;
    } else {  // a destroyed stream's blocks may now be freed on this one, which has its handle
      for (Lane& other : all_) other.always_covered &= other.blocking_handle != stream;
    }
  }
  return lane;
}

// A capture that no route names is another library's, and only the driver can tell of its end.
Lane& Lanes::of_capture(CUstream stream, PoolId graph) {
  const bool is_foreign = !graph;
  if (is_foreign) graph = {streams_.capture_of(stream), ~std::uint64_t{0}};
  const auto is_new = [&](const Lane& lane) { return lane.graph != graph; };
  std::optional<std::weak_ptr<void>> watch;
  if (is_foreign && std::ranges::all_of(all_, is_new)) watch = streams_.watch_graph_of(stream);
  Lane& freed = find_or_add(Lane::Role::graph_frees, graph, 0);  // now, since a free must not fail
  if (watch) freed.foreign_graph = watch;
  return find_or_add(Lane::Role::capture, graph, reinterpret_cast<std::uintptr_t>(stream));
}

void Lanes::cover(const Lane& lane, CUstream stream, bool is_alive) noexcept {
  if (lane.graph || stream == CU_STREAM_PER_THREAD || streams_.is_permanent(stream)) return;
  const StreamId id = lane.role == Lane::Role::stream ? lane.id : Fences::any_stream;
  if (is_alive && !lane.blocking_handle) return fences_.cover(stream, id);
  fences_.leave_uncovered(id);
}

Lane& Lanes::after_unusual_free(const Block& block, CUstream stream) noexcept {
  Lane& origin = *block.lane;
  const bool same_stream = block.stream == stream && (stream != CU_STREAM_PER_THREAD ||
                                                      origin.thread == std::this_thread::get_id());
  if (origin.graph)
    return same_stream ? origin : find_or_add(Lane::Role::graph_frees, origin.graph, 0);
  if (origin.captured()) return unowned_;
  if (same_stream) return origin;
  if (block.stream == stream) return unowned_;  // two threads' streams: either may have used it
  try {
    Lane& lane = of(stream, {});
    return lane.captured() ? unowned_ : lane;
  } catch (const std::exception&) {
    return unowned_;  // always safe
  }
}

Lane& Lanes::find_or_add(Lane::Role role, PoolId graph, StreamId id) {
  for (Lane& lane : all_)
    if (lane.id == id && lane.role == role && lane.graph == graph && &lane != &default_)
      return lane;
  Lane& lane = all_.emplace_back();
  lane.role = role;
  lane.graph = graph;
  lane.id = id;
  return lane;
}

bool Lanes::any_graph() const noexcept {
  return std::ranges::any_of(all_, [](const Lane& lane) { return bool(lane.graph); });
}

bool Lanes::any_gap() const noexcept {
  return std::ranges::any_of(all_,
                             [](const Lane& lane) { return !lane.graph && lane.free_bytes(); });
}

void Lanes::retire(PoolId graph) noexcept {
  if (end_graph(graph)) fences_.cover_device();  // it may have been replayed on any stream
}

// The driver lets go of a graph only after its last replay.
void Lanes::retire_foreign_graphs() noexcept {
  for (Lane& lane : all_)
    if (lane.graph && lane.foreign_graph && lane.foreign_graph->expired()) end_graph(lane.graph);
}

bool Lanes::end_graph(PoolId graph) noexcept {
  bool had_lanes = false;
  for (Lane& lane : all_) {
    if (lane.graph != graph) continue;
    had_lanes = true;
    lane.graph = {};
    lane.role = Lane::Role::retired;
    for (const FreeIndex& index : lane.free)
      index.for_each(0, [&](Block* gap) { gap->freed_at = fences_.stamp_free(); });
  }
  return had_lanes;
}

void Lanes::drop_unused(const Lane& keep) noexcept {
  all_.remove_if([&](const Lane& lane) {
    return &lane != &keep && !lane.permanent && !lane.graph && !lane.live_bytes &&
           !lane.free_bytes();
  });
}

void Lanes::check_invariants(const AddressSpace& space) const {
  std::map<const Lane*, std::size_t> live_bytes, free_bytes;
  space.for_each([&](const Block& block) {
    if (block.state == Block::State::live) live_bytes[block.lane] += block.bytes;
    if (block.state == Block::State::free) free_bytes[block.lane] += block.bytes;
  });
  for (const Lane& lane : all_)
    invariant(live_bytes[&lane] == lane.live_bytes && free_bytes[&lane] == lane.free_bytes(),
              "each lane knows its blocks");
}

}  // namespace rmm_ext
