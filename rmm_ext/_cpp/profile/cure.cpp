// The one thing to try after a request has failed.
#include "profile/explanation.hpp"

namespace rmm_ext {
namespace {

// The last request to fail is often small, so anything at all would have made room for it. Less
// than this share of the memory is what any job has, and not the cause.
constexpr std::size_t notable_part = 10;

std::string cure_for_cap(std::size_t needed, const Explanation& state) {
  return std::string("The GPU has room, but the cap does not. Raise ") + state.cap.setting +
         " to more than " + format_bytes(needed) + ".";
}

// Empty unless memory that is not live is to blame.
std::string cure_for_waste(std::size_t lacking, std::size_t room, const Explanation& state) {
  const std::pair<std::size_t, const char*> causes[] = {
      {state.outside_bytes,
       state.has_pool
           ? "is outside the pool. Stop the other processes that nvidia-smi lists on "
             "this GPU, or call rmm_ext.setup() so that every library shares the pool."
           : "is out of rmm_ext's sight. If nvidia-smi lists no other process on this "
             "GPU, the RMM resource has it: use the default pool, which cannot fragment."},
      {state.graph_bytes,
       "is kept for CUDA graphs and MemPools. Delete those that you no longer need, or let graphs "
       "share one pool: torch.cuda.graph(second, pool=first.pool())."},
      {state.stranded_bytes,
       "is stranded: it is unused, but shares its pages with small tensors that are still alive. "
       "Allocate long-lived tensors together, before the first step."},
      {state.idle_bytes,
       state.is_capturing
           ? "is idle, but no page can move during a capture. Call rmm_ext.trim() before it."
           : "is idle in a pool that cannot use it. Call rmm_ext.trim(), or lower "
             "initial_pool_size."}};
  const auto& [bytes, cure] = *std::ranges::max_element(causes, {}, [](auto c) { return c.first; });
  return bytes >= std::max(lacking, room / notable_part) ? format_bytes(bytes) + " " + cure : "";
}

std::string cure_for_live(std::size_t request, const Explanation& state) {
  const std::vector<Line>& lines = state.lines.largest;
  if (lines.empty() && !state.samples)
    return "Use less memory. With stacks=\"sampled\", this error says which lines hold it.";
  if (lines.empty() || request > lines.front().bytes)
    return "This request is larger than what any line holds. Use a smaller or shorter batch.";
  const Line& first = lines.front();
  if (first.frame.file.empty() && first.nodes.empty())
    return "Use less memory. No line can be named for the largest part, because no Python code "
           "allocated it.";
  return (first.frame.file.empty() ? "Hold less of what the backward pass makes"
                                   : "Hold less at " + place_of(first)) +
         ". If that memory grows from step to step, rmm_ext.explain(holders=True) names the "
         "variable that keeps it. If it does not, make those tensors smaller, or keep them on the "
         "CPU.";
}

}  // namespace

std::size_t available_bytes(const Explanation& state) {
  const std::size_t in_use = excess(state.held_bytes, state.idle_bytes);
  return std::min(state.free_bytes + state.idle_bytes, excess(state.cap.bytes, in_use));
}

std::string cure_other_than_less_memory(std::size_t request, const Explanation& state) {
  if (request > state.total_bytes)
    return "This request alone is larger than the GPU. Check the shape, or split the work.";
  const std::size_t cap = state.cap.bytes;
  const std::size_t in_use = excess(state.held_bytes, state.idle_bytes);
  if (request <= state.free_bytes + state.idle_bytes) {
    // The cap counts whole pages.
    if (round_up(in_use + request, 2 * MiB) > cap) return cure_for_cap(in_use + request, state);
    if (!state.has_pool && request <= state.free_bytes)
      return "The GPU has room, so the limit is the RMM resource's own. Raise its maximum, or use "
             "the default pool.";
  }
  return cure_for_waste(excess(request, state.free_bytes), std::min(cap, state.total_bytes), state);
}

std::string cure_for(std::size_t request, const Explanation& state) {
  const std::string cure = cure_other_than_less_memory(request, state);
  return cure.empty() ? cure_for_live(request, state) : cure;
}

}  // namespace rmm_ext
