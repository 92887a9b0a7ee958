#include "pools/pausing/host_copy.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "driver/context.hpp"
#include "pools/pausing/host_limit.hpp"

namespace rmm_ext {
namespace {

constexpr const char* copy_is_lost =
    "A copy of paused memory stays on the host until the process ends.";

struct Unpin {
  int device;
  bool is_safe = true;

  void operator()(char* memory) const noexcept try {
    if (!is_safe || in_forked_child()) return;
    const DriverScope scope(device);
    driver().host_free.checked(device, memory);
  } catch (const std::exception& error) {
    warn(error, copy_is_lost);
  }
};

}  // namespace

HostCopy::~HostCopy() {
  try {
    wait();
  } catch (const std::exception& error) {
    for (Buffer& buffer : buffers_) {
      std::get_deleter<Unpin>(buffer.memory)->is_safe = false;  // a copy may still be using it
      warn(error, copy_is_lost);
    }
  }
}

// Small pieces fit into the buffers that we have, and large ones take fewer copies.
std::vector<HostCopy::Piece> HostCopy::cut(const std::vector<Range>& ranges,
                                           const std::vector<Range>& blocks) {
  constexpr std::size_t about_this_many = 256;
  std::size_t total = 0;
  for (const Range& range : ranges) total += range.bytes;
  const std::size_t enough = total / about_this_many;

  std::vector<Piece> pieces;
  auto block = blocks.begin();
  for (const Range& range : ranges) {
    std::uintptr_t start = range.address;
    for (; block != blocks.end() && block->address < range.end(); ++block) {
      if (block->address <= start || block->end() - start <= enough) continue;
      pieces.push_back({{start, block->address - start}});
      start = block->address;
    }
    pieces.push_back({{start, range.end() - start}});
  }
  return pieces;
}

// Gives the pieces, largest first, the start of the first buffer that has room for them. Returns
// the bytes of those that fit none.
std::size_t HostCopy::assign_buffers(std::vector<Piece>& pieces) {
  std::vector<Piece*> by_size;
  for (Piece& piece : pieces) by_size.push_back(&piece);
  std::ranges::sort(by_size, [](const Piece* a, const Piece* b) {
    return std::tie(b->bytes, a->address) < std::tie(a->bytes, b->address);
  });
  for (Buffer& buffer : buffers_) buffer.used_bytes = 0;
  std::size_t missing = 0;
  for (Piece* piece : by_size) {
    const auto buffer = std::ranges::find_if(
        buffers_, [&](const Buffer& each) { return each.used_bytes + piece->bytes <= each.bytes; });
    if (buffer == buffers_.end()) {
      missing += piece->bytes;
      continue;
    }
    piece->saved = buffer->memory;
    buffer->used_bytes += piece->bytes;
  }
  return missing;
}

void HostCopy::arrange(const std::vector<Range>& ranges, const std::vector<Range>& blocks) {
  pieces_.clear();
  std::vector<Piece> pieces = cut(ranges, blocks);
  if (const std::size_t missing = assign_buffers(pieces)) {
    std::erase_if(buffers_, [](const Buffer& buffer) { return buffer.used_bytes == 0; });
    buffers_.push_back({pin(missing), missing, 0});
  }

  // In address order, so that neighbours on the device need only one copy.
  for (Buffer& buffer : buffers_) buffer.used_bytes = 0;
  for (const Piece& piece : pieces) {
    Buffer& buffer =
        piece.saved ? *std::ranges::find(buffers_, piece.saved, &Buffer::memory) : buffers_.back();
    char* const place = buffer.memory.get() + buffer.used_bytes;
    const bool continues = buffer.used_bytes && pieces_.back().end() == piece.address &&
                           pieces_.back().saved.get() + pieces_.back().bytes == place &&
                           !std::ranges::binary_search(ranges, piece.address, {}, &Range::address);
    if (!continues) pieces_.push_back({{piece.address, 0}, {buffer.memory, place}});
    pieces_.back().bytes += piece.bytes;
    buffer.used_bytes += piece.bytes;
  }
}

std::shared_ptr<char> HostCopy::pin(std::size_t bytes) const {
  const auto refusal = [&](const std::string& detail) {
    return OutOfMemory("rmm_ext cannot pause on GPU " + std::to_string(device_) +
                       ": the host has no room to pin a copy of " + format_bytes(bytes) + detail +
                       ". Free host memory, or pass keep=False if the contents can be lost.");
  };
  const HostRoom room(bytes);
  if (bytes > room.limit.room)
    throw refusal(", since the container's memory limit of " + format_bytes(room.limit.bytes) +
                  " leaves " + format_bytes(room.limit.room));
  const DriverScope scope(device_);
  void* memory = nullptr;
  if (driver().host_allocate.fails_with(CUDA_ERROR_OUT_OF_MEMORY, device_, &memory, bytes, 0u))
    throw refusal("");
  return {static_cast<char*>(memory), Unpin{device_}};
}

void HostCopy::start_saving() {
  const DriverScope scope(device_);
  in_flight_ = true;
  for (const Piece& piece : pieces_)
    driver().copy_to_host.checked(device_, piece.saved.get(), piece.address, piece.bytes, nullptr);
}

void HostCopy::start_restoring(Range part) {
  const DriverScope scope(device_);
  in_flight_ = true;
  for (auto piece = std::ranges::upper_bound(pieces_, part.address, {}, &Range::end);
       piece != pieces_.end() && piece->address < part.end(); ++piece) {
    const std::uintptr_t start = std::max(part.address, piece->address);
    driver().copy_to_device.checked(device_, start, piece->saved.get() + (start - piece->address),
                                    std::min(part.end(), piece->end()) - start, nullptr);
  }
}

void HostCopy::wait() {
  if (!in_flight_) return;
  const DriverScope scope(device_);
  driver().context_synchronize.checked(device_);
  in_flight_ = false;
}

std::shared_ptr<char> HostCopy::find(Range part) const {
  const auto piece = std::ranges::upper_bound(pieces_, part.address, {}, &Range::end);
  if (piece == pieces_.end() || part.address < piece->address || part.end() > piece->end())
    return nullptr;
  return {piece->saved, piece->saved.get() + (part.address - piece->address)};
}

std::size_t HostCopy::pinned_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.bytes;
  return bytes;
}

}  // namespace rmm_ext
