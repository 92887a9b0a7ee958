#pragma once

#include <map>
#include <optional>
#include <unordered_set>

#include "pools/ledger/entry.hpp"

namespace rmm_ext {

// Blocks of private pools, freed during a capture that holds all of their recorded streams. No
// event can tell when those are done, but the graph can: PyTorch's
// `graph_capture_record_stream_reuse`. The caller holds the device's lock.
class CapturedFrees {
 public:
  struct Freed {
    Entry* entry;
    cuuint64_t capture;
    std::vector<CUgraphNode> last_uses;
  };

  explicit CapturedFrees(Device& device) : device_(device) {}

  bool empty() const noexcept { return freed_.empty(); }
  const std::vector<Freed>& all() const noexcept { return freed_; }

  bool add(Entry* entry) noexcept;  // false if the block is not of this kind

  // Calls `complete` on the stream's blocks whose last uses come before its next node. Once no
  // capture is open, on every block: a graph ends only after all its branches have joined.
  void collect(CUstream stream, const std::function<void(Entry*)>& complete);

 private:
  struct Position {
    cuuint64_t capture;
    std::vector<CUgraphNode> nodes;  // on which the stream's next node will depend
  };
  using Nodes = std::unordered_set<CUgraphNode>;

  std::optional<Position> position_of(CUstream stream) const;
  void add_with_ancestors(std::vector<CUgraphNode> nodes, Nodes& known) const;

  Device& device_;
  std::vector<Freed> freed_;
  std::map<std::pair<cuuint64_t, CUstream>, Nodes> behind_;  // so that no node is visited twice
};

}  // namespace rmm_ext
