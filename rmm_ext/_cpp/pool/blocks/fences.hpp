#pragma once

#include <map>

#include "streams/streams.hpp"

namespace rmm_ext {

// Frees are stamped with an epoch; a fence covers every free up to its own. 0 is "never used".
using Epoch = std::uint64_t;

// Tells when the work that was queued at a free has finished. The freeing stream alone is not
// enough: FSDP2 frees a block while another stream still reads it, without saying so. One event for
// the whole context would do, but it invalidates the capture of any other library. So a fence is an
// event on each permanent stream, which covers the blocking streams through the default one. Any
// other stream may be gone by then, so it is covered at its free.
class Fences {
 public:
  static constexpr StreamId any_stream = 0;

  explicit Fences(Streams& streams) : streams_(streams) {}

  Epoch stamp_free() noexcept { return last_free_ = open_epoch_; }

  // These put the work that is queued now into the next fence.
  void cover(CUstream stream, StreamId id) noexcept;  // it must be alive; the id may be unknown
  void cover_device() noexcept;                       // this would invalidate a capture
  // For a stream that cannot be covered now. Until it is, no fence can be recorded.
  void leave_uncovered(StreamId stream) noexcept;
  bool is_uncovered(StreamId stream) const noexcept { return uncovered_ == stream; }

  // The work behind the frees up to this epoch has finished.
  Epoch settled() const noexcept { return settled_; }
  bool all_settled() const noexcept { return last_free_ <= settled_; }

  // Covers every free so far with a fence, and looks which fences have been reached. False if a
  // capture or an uncovered stream is in the way.
  bool advance();

  // The rest cover the whole device, as cudaFree does, and can invalidate a capture.
  bool advance_for_device();
  // Orders the stream after all that is queued on the device, and returns the epoch that this
  // covers. Zero if the driver cannot do that, or the work has finished anyway.
  Epoch block_stream(CUstream stream);
  // Settles every free so far. Returns whether the host had to wait for that.
  bool block_host();

 private:
  static constexpr std::size_t most_pending = 8;

  struct Fence {
    Epoch epoch;
    bool is_of_device;
    std::vector<CudaEvent> events;            // of the permanent streams, or the one of the device
    std::map<StreamId, CudaEvent> of_others;  // under `any_stream`, of the whole device
  };

  bool record();
  bool record_device();
  void add(std::vector<CudaEvent> events, bool is_of_device);
  void poll();

  Streams& streams_;
  Epoch open_epoch_ = 1, last_free_ = 0, settled_ = 0;
  std::vector<Fence> pending_;
  std::map<StreamId, CudaEvent> covered_;  // since the last fence
  std::optional<StreamId> uncovered_;      // `any_stream` if there are several
};

}  // namespace rmm_ext
