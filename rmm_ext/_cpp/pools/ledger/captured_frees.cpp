#include "pools/ledger/captured_frees.hpp"

namespace rmm_ext {

// None unless the stream is being captured, and the driver (CUDA 12.3 or later) can tell.
std::optional<CapturedFrees::Position> CapturedFrees::position_of(CUstream stream) const {
  if (is_default_stream(stream) || stream == CU_STREAM_PER_THREAD) return std::nullopt;
  const ScopedContext context(device_.index);
  CUstreamCaptureStatus status;
  cuuint64_t capture;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  if (driver().stream_capture_info(stream, &status, &capture, nullptr, &nodes, &edges, &count) ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
    return std::nullopt;
  return Position{capture, {nodes, nodes + count}};
}

bool CapturedFrees::add(Entry* entry) noexcept try {
  if (entry->source != Entry::Source::private_pool) return false;
  const auto own = position_of(entry->request.stream);
  if (!own) return false;
  Freed freed{entry, own->capture, {}};
  for (const Use& use : entry->uses) {
    if (use.whole_device || use.device != device_.index) return false;
    const auto other = position_of(use.stream);
    if (!other || other->capture != own->capture) return false;
    freed.last_uses.insert(freed.last_uses.end(), other->nodes.begin(), other->nodes.end());
  }
  freed_.push_back(std::move(freed));
  entry->uses.clear();
  return true;
} catch (const std::exception&) {
  return false;
}

void CapturedFrees::add_with_ancestors(std::vector<CUgraphNode> nodes, Nodes& known) const {
  const ScopedContext context(device_.index);
  while (!nodes.empty()) {
    const CUgraphNode node = nodes.back();
    nodes.pop_back();
    if (!known.insert(node).second) continue;
    std::size_t count = 0;
    driver().node_dependencies.checked(device_.index, node, nullptr, nullptr, &count);
    if (count == 0) continue;
    std::vector<CUgraphEdgeData> edges(count);  // or the driver refuses some kinds of edge
    nodes.resize(nodes.size() + count);
    driver().node_dependencies.checked(device_.index, node, &nodes[nodes.size() - count],
                                       edges.data(), &count);
  }
}

void CapturedFrees::collect(CUstream stream, const std::function<void(Entry*)>& complete) {
  if (!device_.captures.any()) {
    for (const Freed& freed : freed_) complete(freed.entry);
    freed_.clear();
  } else if (auto now = position_of(stream)) {
    Nodes& behind = behind_[{now->capture, stream}];
    add_with_ancestors(std::move(now->nodes), behind);
    std::erase_if(freed_, [&](const Freed& freed) {
      const bool joined =
          freed.capture == now->capture && freed.entry->request.stream == stream &&
          std::ranges::all_of(freed.last_uses, [&](auto node) { return behind.contains(node); });
      if (joined) complete(freed.entry);
      return joined;
    });
  }
  if (!device_.captures.any()) behind_.clear();
}

}  // namespace rmm_ext
