// What torch.cuda.memory._record_memory_history keeps, and the trackers that hear of it live.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "registration.hpp"

namespace rmm_ext::adaptor {

// The core reports to us under its locks, so nothing may call the core under ours.
class History {
 public:
  using Level = caching::RecordContext;

  static inline thread_local std::string user_metadata;
  static inline thread_local std::vector<std::string> compile_contexts;

  // Lends a stack to whatever the core reports during one call from this thread.
  class Cause {
   public:
    explicit Cause(Context context) : outer_(std::exchange(cause_, std::move(context))) {}
    ~Cause() { cause_ = std::move(outer_); }

   private:
    Context outer_;
  };

  static bool enabled() { return detours & kHistory; }

  void configure(bool enabled, caching::CreateContextFn gather, size_t max_entries, Level when,
                 bool clear, const std::vector<std::string>& skipped_actions) {
    TORCH_CHECK(when == Level::NEVER || gather,
                "recording stacks needs a function that gathers them");
    const unsigned skipped = parse_actions(skipped_actions);
    {
      std::lock_guard lock(mutex_);
      skipped_ = skipped;
      max_entries_ = std::max<size_t>(max_entries, 1);
      if (gather) gather_ = gather;
      level_ = enabled ? when : Level::NEVER;
      if (enabled) {
        detours |= kHistory;
      } else {
        detours &= ~kHistory;
        block_contexts_.clear();
        segment_contexts_.clear();
      }
      if (!enabled || clear) {
        traces_.clear();
        annotations_.clear();
      }
    }
    follow_core();
  }

  void attach(caching::AllocatorTraceTracker tracker) {
    {
      std::lock_guard lock(mutex_);
      trackers_.push_back(std::move(tracker));
      detours |= kTrackers;
    }
    follow_core();
  }

  // May take the GIL.
  Context gather(Level needed) const { return level_.load() < needed ? nullptr : gather_.load()(); }

  void allocated(const rmm_ext_block& block) {
    std::lock_guard lock(mutex_);
    if (is_own_segment(block)) segment_taken(block);
    if (cause_ && enabled()) block_contexts_[block.ptr] = cause_;
    record(Action::ALLOC, block, block.requested_bytes, cause_);
  }

  void free_requested(const rmm_ext_block& block) {
    std::lock_guard lock(mutex_);
    record(Action::FREE_REQUESTED, block, block.requested_bytes,
           cause_ ? cause_ : find(block_contexts_, block.ptr));
  }

  // For entries that are about no block: `address` and `bytes` mean what torch says for `action`.
  void note(Action action, int device, size_t address, size_t bytes, cudaStream_t stream,
            MempoolId_t pool) {
    const rmm_ext_block where{
        .ptr = reinterpret_cast<void*>(address), .stream = stream, .device = device, .pool = pool};
    std::lock_guard lock(mutex_);
    record(action, where, bytes, cause_);
  }

  void annotate_block(const rmm_ext_block& block, const std::string& metadata) {
    const Context context = gather(Level::ALLOC);
    std::lock_guard lock(mutex_);
    TraceEntry entry = describe(*annotate_action(), block, block.requested_bytes, context);
    entry.user_metadata_ = metadata;
    publish(std::move(entry));
  }

  void annotate_time(const std::vector<std::pair<std::string, std::string>>& metadata) {
    if (!enabled()) return;
    Annotation entry(current_device(), 0);
    entry.time_.t_ = microseconds();
    for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
    std::lock_guard lock(mutex_);
    append(annotations_, std::move(entry));
  }

  Context block_context(const void* ptr) {
    std::lock_guard lock(mutex_);
    return find(block_contexts_, ptr);
  }

  Context segment_context(const void* ptr) {
    std::lock_guard lock(mutex_);
    return find(segment_contexts_, ptr);
  }

  void copy_into(caching::SnapshotInfo& snapshot) {
    std::lock_guard lock(mutex_);
    snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
    for (int device = 0; device < device_count; ++device)
      snapshot.device_traces.emplace_back(traces_[device].begin(), traces_[device].end());
  }

 private:
  using Annotation = decltype(caching::SnapshotInfo::external_annotations)::value_type;
  using Contexts = std::unordered_map<const void*, Context>;

  static unsigned parse_actions(const std::vector<std::string>& names) {
    static constexpr std::string_view kInOrder[] = {
        "alloc",       "free_requested", "free_completed", "segment_alloc", "segment_free",
        "segment_map", "segment_unmap",  "snapshot",       "oom",           "annotate"};
    static_assert(Action::ALLOC == 0 && Action::SEGMENT_MAP == 5 && Action::OOM == 8);
    unsigned actions = 0;
    for (const std::string& name : names) {
      const auto* found = std::find(std::begin(kInOrder), std::end(kInOrder), name);
      TORCH_CHECK(found != std::end(kInOrder), "Unknown TraceEntry action: ", name);
      actions |= 1u << (found - kInOrder);
    }
    return actions;
  }

  static time_t microseconds() {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  }

  static Context find(const Contexts& contexts, const void* ptr) {
    const auto found = contexts.find(ptr);
    return found == contexts.end() ? nullptr : found->second;
  }

  static Context take(Contexts& contexts, const void* ptr) {
    auto node = contexts.extract(ptr);
    return cause_ ? cause_ : node ? node.mapped() : nullptr;
  }

  // We cannot see inside another RMM resource, so each of its blocks is a segment.
  static bool is_own_segment(const rmm_ext_block& block) {
    return block.pool == kNoPool && !block.paged;
  }

  void follow_core() {
    std::lock_guard lock(following_);
    rmm_ext_observe(detours & (kHistory | kTrackers) ? &observe : nullptr);
  }

  static void observe(rmm_ext_change change, const rmm_ext_block* where) noexcept {
    try {
      immortal<History>().changed(change, *where);
    } catch (const std::exception& error) {
      fprintf(stderr, "rmm_ext: a tracker of PyTorch's allocator failed: %s\n", error.what());
    }
  }

  void changed(rmm_ext_change change, const rmm_ext_block& where) {
    std::lock_guard lock(mutex_);
    // A snapshot shows a private pool's segment as cut out of the pages around it. The viewer
    // replays the trace backwards from there, so the trace must cut and mend them too.
    rmm_ext_block pages = where;
    pages.pool = {};
    switch (change) {
      case RMM_EXT_FREE_COMPLETED:
        record(Action::FREE_COMPLETED, where, where.requested_bytes,
               take(block_contexts_, where.ptr));
        if (is_own_segment(where)) segment_returned(where);
        break;
      case RMM_EXT_SEGMENT_TAKEN:
        if (where.paged) keep(describe(Action::SEGMENT_UNMAP, pages, where.bytes, cause_));
        segment_taken(where);
        break;
      case RMM_EXT_SEGMENT_RETURNED:
        segment_returned(where);
        if (where.paged) keep(describe(Action::SEGMENT_MAP, pages, where.bytes, cause_));
        break;
      case RMM_EXT_PAGE_MAPPED:
        record(Action::SEGMENT_MAP, where, where.bytes, cause_);
        break;
      case RMM_EXT_PAGE_UNMAPPED:
        record(Action::SEGMENT_UNMAP, where, where.bytes, cause_);
        break;
      // To a tracker, such as NCCL's, a segment ends with its pages. In the history it lives on.
      case RMM_EXT_SEGMENT_PAUSED:
        if (!trackers_.empty() && paused_segments_.insert(where.ptr).second)
          tell_trackers(describe(Action::SEGMENT_FREE, where, where.bytes, cause_));
        break;
      case RMM_EXT_SEGMENT_RESUMED:
        if (paused_segments_.erase(where.ptr))
          tell_trackers(describe(Action::SEGMENT_ALLOC, where, where.bytes, cause_));
        break;
    }
  }

  void segment_taken(const rmm_ext_block& where) {
    if (cause_ && enabled()) segment_contexts_[where.ptr] = cause_;
    record(Action::SEGMENT_ALLOC, where, where.bytes, cause_);
  }

  void segment_returned(const rmm_ext_block& where) {
    Context context = take(segment_contexts_, where.ptr);
    if (paused_segments_.erase(where.ptr))
      return keep(describe(Action::SEGMENT_FREE, where, where.bytes, std::move(context)));
    record(Action::SEGMENT_FREE, where, where.bytes, std::move(context));
  }

  TraceEntry describe(Action action, const rmm_ext_block& where, size_t bytes, Context context) {
    return TraceEntry(action, static_cast<DeviceIndex>(where.device), address_of(where.ptr), bytes,
                      where.stream, where.pool, c10::getApproximateTime(),
                      level_.load() >= Level::ALLOC ? std::move(context) : nullptr,
                      compile_contexts.empty() ? "N/A" : compile_contexts.back(), user_metadata);
  }

  void record(Action action, const rmm_ext_block& where, size_t bytes, Context context) {
    if (detours & (kHistory | kTrackers))
      publish(describe(action, where, bytes, std::move(context)));
  }

  void tell_trackers(const TraceEntry& entry) const {
    for (const auto& tracker : trackers_) tracker(entry);
  }

  void publish(TraceEntry entry) {
    tell_trackers(entry);
    keep(std::move(entry));
  }

  void keep(TraceEntry entry) {
    if (!enabled() || skipped_ >> entry.action_ & 1) return;
    entry.time_.t_ = microseconds();
    append(traces_[entry.device_], std::move(entry));
  }

  template <class Entry>
  void append(std::deque<Entry>& entries, Entry&& entry) {
    while (entries.size() >= max_entries_) entries.pop_front();
    entries.push_back(std::move(entry));
  }

  static inline thread_local Context cause_;

  std::mutex mutex_, following_;
  std::atomic<Level> level_{Level::NEVER};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  size_t max_entries_ = 1;
  unsigned skipped_ = 0;
  std::unordered_map<int, std::deque<TraceEntry>> traces_;
  std::deque<Annotation> annotations_;
  Contexts block_contexts_, segment_contexts_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  std::unordered_set<const void*> paused_segments_;  // whose end the trackers have heard of
};

inline History& history() { return immortal<History>(); }

}  // namespace rmm_ext::adaptor
