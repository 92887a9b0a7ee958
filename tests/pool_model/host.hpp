// Pinned host memory, and which of the GPU's addresses each part of it is a copy of.
#pragma once

#include <atomic>

#include "memory.hpp"

namespace model {

// If the driver fails as a copy is given back, the core keeps it and warns.
inline std::atomic<std::size_t> abandoned_copies;

inline void count_warnings_of_abandoned_copies() {
  const auto pass_on = [](void*, const char* text, std::size_t size) {
    abandoned_copies += std::string_view(text, size).find("stays on the host") < size;
    return write(STDERR_FILENO, text, size);
  };
  stderr = fopencookie(nullptr, "w", {nullptr, pass_on, nullptr, nullptr});
  std::setvbuf(stderr, nullptr, _IOLBF, BUFSIZ);
}

class Host {
 public:
  Host(Memory& memory, Timeline& timeline) : memory_(memory), timeline_(timeline) {}

  std::uintptr_t pin(std::size_t bytes) {
    buffers_[next_address_].bytes = bytes;
    return std::exchange(next_address_, next_address_ + bytes);
  }

  void unpin(const void* pointer) {
    const auto found = buffers_.find(std::uintptr_t(pointer));
    require(found != buffers_.end(), "freed host memory that is not pinned");
    require(timeline_.precedes(Timeline::legacy, found->second.used_at, 0),
            "freed host memory under a copy");
    buffers_.erase(found);
  }

  void save(const void* to, CUdeviceptr from, std::size_t bytes) {
    Buffer& buffer = queue_copy(std::uintptr_t(to), bytes);
    std::erase_if(buffer.saved, [&](const auto& old) {
      return old.first < std::uintptr_t(to) + bytes &&
             std::uintptr_t(to) < old.first + old.second.bytes;
    });
    buffer.saved[std::uintptr_t(to)] = {from, bytes};
    memory_.copy(from, bytes, buffer.used_at, false);
  }

  void restore(CUdeviceptr to, const void* from, std::size_t bytes) {
    Buffer& buffer = queue_copy(std::uintptr_t(from), bytes);
    const auto* at = last_under(buffer.saved, std::uintptr_t(from) + 1);
    const std::size_t offset = at ? std::uintptr_t(from) - at->first : 0;
    require(at && at->second.source + offset == to && offset + bytes <= at->second.bytes,
            "a block got contents that were not saved from it");
    memory_.copy(to, bytes, buffer.used_at, true);
  }

  // After a resume that began then. Its buffers are reused, and what they hold is out of date.
  void forget_contents_used_since(Time start) {
    for (auto& [_, buffer] : buffers_)
      if (buffer.used_at > start) buffer.saved.clear();
  }

  bool has_copy() const { return buffers_.size() > abandoned_copies; }
  std::size_t pinned_bytes() const {
    std::size_t bytes = 0;
    for (const auto& [_, buffer] : buffers_) bytes += buffer.bytes;
    return bytes;
  }

 private:
  struct Saved {
    CUdeviceptr source;
    std::size_t bytes;
  };
  struct Buffer {
    std::size_t bytes = 0;
    Time used_at = 0;
    std::map<std::uintptr_t, Saved> saved;
  };

  Buffer& queue_copy(std::uintptr_t address, std::size_t bytes) {
    auto* at = last_under(buffers_, address + 1);
    require(at && address + bytes <= at->first + at->second.bytes, "copied past pinned memory");
    timeline_.enqueue(Timeline::legacy);
    at->second.used_at = timeline_.now();
    return at->second;
  }

  Memory& memory_;
  Timeline& timeline_;
  std::uintptr_t next_address_ = 1 << 20;
  std::map<std::uintptr_t, Buffer> buffers_;
};

}  // namespace model
