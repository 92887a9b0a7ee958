#pragma once

#include <vector>

#include "pools/members/members.hpp"
#include "profile/sampling/profile.hpp"

namespace rmm_ext {

class PrivatePool;

// Memory from outside our pools, which goes back when this is destroyed.
struct ForeignBlock : DestroyedUnlocked {
  void* ptr = nullptr;
  CUstream stream = nullptr;  // on which it goes back
};

// Work that must finish before a freed block is used again.
struct Use {
  int device;
  bool whole_device;  // for when the stream is unknown, or may be gone by the time of the free
  CUstream stream;

  auto operator<=>(const Use&) const = default;
};

// One of PyTorch's blocks, or one segment of a private pool.
struct Entry {
  enum class Source : std::uint8_t { pool, foreign, private_pool };

  void* ptr;
  Request request;              // with the bytes that it takes
  std::size_t requested_bytes;  // zero for a segment
  Source source;
  bool paused;  // and so left out of the budget
  unsigned unfinished_uses;
  Sample sample;  // unless a segment
  Block* block;   // unless foreign
  // The pool whose pages it lies on, also through a segment or another resource. May be null.
  Member* backing;
  PrivatePool* private_pool;  // if that is its source
  std::vector<Use> uses;
  std::unique_ptr<ForeignBlock> foreign;
  Entry* next_pending;

  bool is_segment() const noexcept { return requested_bytes == 0; }
  Event event(Event::Kind kind) const noexcept {
    return {kind, ptr, request, requested_bytes, backing && source != Source::private_pool};
  }
};

// Takes a record and lets `fill` find memory for it. The record goes back if that throws.
inline Entry* new_entry(Slab<Entry>& entries, const Request& request, auto fill) {
  entries.make_room(1);
  Entry* entry = entries.take();
  entry->request = request;
  entry->paused = false;
  try {
    fill(*entry);
  } catch (...) {
    entries.give(entry);
    throw;
  }
  return entry;
}

}  // namespace rmm_ext
