#include "profile/lines.hpp"

#include <cmath>

namespace rmm_ext {
namespace {

// The samples of one client, and its live bytes, which are known exactly.
struct ClientTotal {
  std::size_t live, exact = 0, estimated = 0;

  // Makes the estimates add up to what is live. Not if they fall short by more than chance allows:
  // then the rest was allocated while stacks were off.
  double scale(std::size_t interval) const {
    const double wanted = double(excess(live, exact)), found = double(estimated);
    const double chance = interval == unlimited ? 0 : 4 * std::sqrt(wanted * double(interval));
    return found > 0 && wanted <= found + chance ? wanted / found : 1;
  }
};

struct Group {
  const Origin* origin = nullptr;
  double bytes = 0, blocks = 0;
  bool is_estimated = false;
  std::vector<std::pair<const Tally*, double>> tallies;  // with their bytes
};

template <class Bytes>
std::vector<std::pair<std::string, Bytes>> largest_first(const std::map<std::string, Bytes>& sums) {
  std::vector<std::pair<std::string, Bytes>> sorted(sums.begin(), sums.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& sum) { return sum.second; });
  return sorted;
}

std::vector<std::pair<Frame, std::size_t>> model_frames_of(const Group& group) {
  std::map<std::uint64_t, std::pair<Frame, std::size_t>> by_id;
  for (const auto& [tally, bytes] : group.tallies)
    if (const auto& frame = tally->origin->model_frame)
      by_id.try_emplace(frame->id, *frame, 0).first->second.second += std::llround(bytes);
  std::vector<std::pair<Frame, std::size_t>> frames;
  for (auto& [_, sum] : by_id) frames.push_back(std::move(sum));
  std::ranges::stable_sort(frames, std::greater(), [](const auto& sum) { return sum.second; });
  return frames;
}

Line line_of(const Group& group) {
  Line line{group.origin->id,
            group.origin->frame,
            group.origin->library,
            std::size_t(std::llround(group.bytes)),
            std::size_t(std::max(1ll, std::llround(group.blocks))),
            group.is_estimated};
  std::map<std::string, double> by_node;
  for (const auto& [tally, bytes] : group.tallies)
    if (!tally->stack->node.empty()) by_node[tally->stack->node] += bytes;
  for (const auto& [node, _] : largest_first(by_node)) line.nodes.push_back(node);
  const auto heaviest = std::ranges::max(group.tallies, {}, [](auto sum) { return sum.second; });
  for (const auto& frame : heaviest.first->stack->frames) line.frames.push_back(*frame);
  line.callers = callers_of_site(*heaviest.first->stack);
  line.model_frames = model_frames_of(group);
  return line;
}

// Only the split among other libraries comes from the samples.
auto by_library(const std::map<std::string, double>& sampled, std::size_t torch,
                std::size_t other) {
  std::map<std::string, std::size_t> bytes;
  std::size_t* last = nullptr;
  for (const auto& [library, share] : sampled)
    other -= *(last = &bytes[library]) = std::min(other, std::size_t(std::llround(share)));
  (last && other < block_alignment / 2 ? *last : bytes["other"]) += other;  // mere rounding, or not
  bytes["torch"] += torch;
  std::erase_if(bytes, [](const auto& share) { return share.second == 0; });
  return largest_first(bytes);
}

}  // namespace

Lines find_lines(const Profile& profile, const Resident& resident, std::size_t top) {
  ClientTotal torch{resident.torch_bytes}, other{resident.other_bytes};
  std::vector<const Tally*> tallies;
  profile.for_each_live([&](const Tally& tally) {
    if (resident.paused.contains(tally.region) || resident.unmapped.contains(&tally)) return;
    ClientTotal& total = tally.client == Client::torch ? torch : other;
    total.exact += tally.exact.bytes;
    total.estimated += tally.estimated.bytes;
    if (!tally.origin)
      tally.origin = std::make_shared<Origin>(origin_of(*tally.stack, tally.client));
    tallies.push_back(&tally);
  });

  const std::size_t interval = profile.sampler.interval();
  const double torch_scale = torch.scale(interval), other_scale = other.scale(interval);
  std::unordered_map<std::uint64_t, Group> by_origin;
  std::map<std::string, double> of_other_libraries;
  for (const Tally* tally : tallies) {
    const double scale = tally->client == Client::torch ? torch_scale : other_scale;
    const double bytes = double(tally->exact.bytes) + scale * double(tally->estimated.bytes);
    Group& group = by_origin[tally->origin->id];
    group.origin = tally->origin.get();
    group.bytes += bytes;
    group.blocks += tally->exact.blocks + scale * tally->estimated.blocks;
    group.is_estimated |= tally->estimated.bytes != 0;
    group.tallies.emplace_back(tally, bytes);
    if (tally->client == Client::other) of_other_libraries[group.origin->library] += bytes;
  }

  std::vector<const Group*> groups;
  for (const auto& [_, group] : by_origin) groups.push_back(&group);
  const auto rest = groups.begin() + std::min(top, groups.size());
  std::partial_sort(groups.begin(), rest, groups.end(), [](const Group* a, const Group* b) {
    return std::tie(b->bytes, a->origin->frame.file, a->origin->frame.line, a->origin->id) <
           std::tie(a->bytes, b->origin->frame.file, b->origin->frame.line, b->origin->id);
  });
  Lines lines;
  for (const Group* group : groups) {
    if (lines.largest.size() < top) {
      lines.largest.push_back(line_of(*group));
    } else {
      ++lines.more;
      lines.bytes_of_more += std::llround(group->bytes);
    }
  }
  lines.by_library = by_library(of_other_libraries, torch.live, other.live);
  return lines;
}

}  // namespace rmm_ext
