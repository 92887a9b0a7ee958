// The narrow interface between the core and the torch adaptor, which is compiled apart from it.
//
// Memory is taken and given back only through the Cython hooks:
//
//   void* allocate(size_t size, int device, CUstream stream);
//   void deallocate(void* ptr, size_t size, int device, CUstream stream);
//
// `allocate` returns null for zero bytes. `deallocate` ignores null, remembers size and stream by
// itself, and accepts RMM_EXT_ANY_DEVICE. Failures are C++ exceptions, here and in the hooks:
// std::bad_alloc when memory runs out, std::invalid_argument for a pointer or pool that is not
// ours, otherwise std::runtime_error. Every function may be called from any thread.
// Only standard types that are the same under both of libstdc++'s ABIs may cross: no strings.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

extern "C" {

#define RMM_EXT_ANY_DEVICE (-1)

using rmm_ext_stream = struct CUstream_st*;

// torch's MempoolId_t. {0, 0} stands for memory outside every private pool.
using rmm_ext_pool_id = std::pair<unsigned long long, unsigned long long>;

struct rmm_ext_stat {
  int64_t current, peak, added, removed;
};

enum { RMM_EXT_ALL, RMM_EXT_SMALL, RMM_EXT_LARGE, RMM_EXT_SIZE_KINDS };
using rmm_ext_stats = std::array<rmm_ext_stat, RMM_EXT_SIZE_KINDS>;

// PyTorch's share of one device. A block is active until its recorded streams are done with it.
struct rmm_ext_statistics {
  rmm_ext_stats allocations, allocated_bytes, active, active_bytes, requested_bytes;
  // The pages of our pools, plus what PyTorch has from any other resource or allocator.
  // Other libraries' live bytes are not reserved.
  rmm_ext_stats segments, reserved_bytes;
  int64_t retries, failures;
};

// Paused blocks are left out, here and in the statistics.
struct rmm_ext_usage {
  size_t torch_bytes;  // taken by PyTorch, whole segments of private pools included
  size_t other_bytes;  // live for other libraries in our pools
  size_t held_bytes;   // those, and the idle pages of our pools
  size_t cap_bytes;    // the lower of the pool's maximum and the limit; SIZE_MAX without either
};

enum rmm_ext_block_state {
  RMM_EXT_BLOCK_LIVE,
  RMM_EXT_BLOCK_AWAITING_STREAMS,
  RMM_EXT_BLOCK_OTHER_LIBRARY,
};

struct rmm_ext_block {
  void* ptr;
  size_t bytes, requested_bytes;
  rmm_ext_stream stream;
  int device;
  rmm_ext_pool_id pool;
  rmm_ext_block_state state;
  bool paged;  // in one of our pools; false within the segments of a private pool
};

// Segments never overlap, and each block lies inside one. What no block covers is free.
struct rmm_ext_segment {
  void* ptr;
  size_t bytes;
  rmm_ext_stream stream;
  rmm_ext_pool_id pool;
  int64_t serial;  // the order in which private pools took their segments
  bool small;
  bool paged;  // a mapped run of one of our pools
  std::vector<rmm_ext_block> blocks{};
};

enum rmm_ext_change {
  RMM_EXT_FREE_COMPLETED,
  RMM_EXT_SEGMENT_TAKEN,  // by a private pool, or by a pool whose blocks lie in segments
  RMM_EXT_SEGMENT_RETURNED,
  RMM_EXT_PAGE_MAPPED,
  RMM_EXT_PAGE_UNMAPPED,
  RMM_EXT_SEGMENT_PAUSED,
  RMM_EXT_SEGMENT_RESUMED,
};

// Where a private pool's segments come from, if not from the device's RMM resource.
// Called with no lock held and the device's context current.
struct rmm_ext_segment_source {
  std::function<void*(size_t bytes, rmm_ext_stream stream)> allocate;  // null or throws if full
  std::function<void(void* ptr)> deallocate;
};

// Called under the device's lock, on the allocating thread.
using rmm_ext_stream_filter = std::function<bool(rmm_ext_stream)>;

// In a handler: the driver's status if the exception is a failed CUDA call, else zero.
int rmm_ext_caught_status(void);
// The text of a failed request, with the kinds of memory and the cure that fits them, as a C
// string. It takes the GIL, so the caller must hold no lock.
std::vector<char> rmm_ext_advise(int device, size_t bytes, const char* failure);

// ---- Streams ----

// Promises that a stream is never destroyed, which spares driver calls whenever it is used.
void rmm_ext_declare_permanent_stream(int device, rmm_ext_stream stream);
// Ignores pointers that are not ours. `stream_device` may be RMM_EXT_ANY_DEVICE.
void rmm_ext_record_stream(void* ptr, rmm_ext_stream stream, int stream_device);
// As if every stream of its device were recorded on the block: cudaFree's ordering.
void rmm_ext_record_device(void* ptr);

// ---- Accounts ----

bool rmm_ext_find_block(const void* ptr, rmm_ext_block* block);
// The private pool's segment that holds a live block; for any other block, what its resource gave.
bool rmm_ext_find_segment(const void* ptr, rmm_ext_segment* segment);
rmm_ext_statistics rmm_ext_get_statistics(int device);
// The bytes reserved by each private pool that there has been.
std::map<rmm_ext_pool_id, rmm_ext_stats> rmm_ext_private_pool_statistics(int device);
void rmm_ext_reset_peaks(int device);
void rmm_ext_reset_totals(int device);
void rmm_ext_get_usage(int device, rmm_ext_usage* usage);
std::vector<rmm_ext_segment> rmm_ext_snapshot(int device);  // all in address order
// One observer, or null. It must not allocate or free through us, throw or take the GIL.
void rmm_ext_observe(void (*observer)(rmm_ext_change change, const rmm_ext_block* where));

// `running` gives the mangled type name of this thread's autograd node, or null, for its stacks. It
// is called under a device's lock, and must not take the GIL.
void rmm_ext_name_autograd_nodes(const char* (*running)() noexcept);

// ---- Giving back, limits and peers ----

// Trims every device in use down to its initial pool size; devices that are capturing are skipped.
void rmm_ext_empty_cache(void);
// `release_tensors` is called, with no lock held, before any request or resume fails.
void rmm_ext_on_shortage(void (*release_tensors)());
// Bounds all that is held, and gives back the idle pages over it. SIZE_MAX lifts it.
void rmm_ext_set_limit(int device, size_t bytes);
// PyTorch's garbage_collection_threshold (or zero), expandable_segments and
// graph_capture_record_stream_reuse.
void rmm_ext_apply_settings(int device, double collection_threshold, bool expandable_segments,
                            bool reuse_in_capture);
// Lets `accessor` reach the pages, present and future, of the pools on `owner`.
void rmm_ext_grant_peer_access(int accessor, int owner);
// For when torch neither names its peers nor copies with cudaMemcpyPeerAsync. Grants access to
// every capable device. Such a copy cannot reach pages without it, so if any device is incapable,
// cudaMalloc stands in for our pool, for PyTorch alone.
void rmm_ext_expect_plain_copies(int owner);
bool rmm_ext_is_paged(const void* ptr);  // whether the address lies on pages that we have mapped

// ---- Regions ----

// Has the region of a backward pass kept by the caller, who hands it on to the threads that work
// for this one. `get` gives what `set` was last given, or null; it must not take the GIL. Call
// once.
void rmm_ext_carry_regions(void* (*get)() noexcept, void (*set)(std::shared_ptr<void> scope));
void rmm_ext_outside_regions(const std::function<void()>& allocate);
// The listeners hear at once, and then at each change, whether any region is open and whether
// anything is paused. They must not call the core.
void rmm_ext_watch_regions(void (*any_open)(bool) noexcept, void (*any_paused)(bool) noexcept);
// Throws, with the cause and the cure, if a tensor at that address is paused.
void rmm_ext_refuse_if_paused(int device, const void* ptr);

// ---- Private pools: graphs and torch.cuda.MemPool ----

// Creates the pool or adds a user. The source may be empty, and only a new pool keeps it.
void rmm_ext_retain_pool(int device, rmm_ext_pool_id pool, rmm_ext_segment_source source);
void rmm_ext_release_pool(int device, rmm_ext_pool_id pool);
int rmm_ext_pool_users(int device, rmm_ext_pool_id pool);
void rmm_ext_set_pool_use_on_oom(int device, rmm_ext_pool_id pool, bool use_on_oom);
void rmm_ext_set_pool_no_split(int device, rmm_ext_pool_id pool);
// Retains the pool and sends it the allocations that the filter accepts; the newest route wins.
// If it `captures`, the device is treated as capturing a graph while it is open.
void rmm_ext_begin_route(int device, rmm_ext_pool_id pool, rmm_ext_stream_filter accepts,
                         bool captures);
void rmm_ext_end_route(int device, rmm_ext_pool_id pool);
// Makes a free range of a private pool's segment a live block again, for restoring checkpoints.
void rmm_ext_allocate_at(int device, void* ptr, size_t requested_bytes);
// Completes the frees that wait on recorded streams; with `wait`, even if the host must block.
void rmm_ext_collect(int device, bool wait);

}  // extern "C"
