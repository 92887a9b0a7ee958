#pragma once

#include <memory>
#include <vector>

#include "base/units.hpp"

namespace rmm_ext {

// The contents of a device's ranges, in pinned host memory. Copies are queued on the legacy stream,
// and none may start while a graph is being captured.
//
// Pinning and freeing take about fifteen times as long as the copies. So one object serves pause
// after pause, and pins only what it lacks.
class HostCopy {
 public:
  explicit HostCopy(int device) : device_(device) {}
  HostCopy(const HostCopy&) = delete;
  ~HostCopy();

  // Finds a place for the ranges, with each of the blocks in one piece. Both are in address order.
  // If it throws, as with OutOfMemory, the object is good only for destroying.
  void arrange(const std::vector<Range>& ranges, const std::vector<Range>& blocks);
  void start_saving();
  void start_restoring(Range part);  // which lies within one of the ranges
  void wait();

  // Where a part of one block is saved, or null. The result keeps that memory alive.
  std::shared_ptr<char> find(Range part) const;
  std::size_t pinned_bytes() const noexcept;

  bool is_retained = false;  // the program may read it after the resume

 private:
  struct Buffer {
    std::shared_ptr<char> memory;
    std::size_t bytes, used_bytes;
  };
  struct Piece : Range {
    std::shared_ptr<char> saved{};
  };

  static std::vector<Piece> cut(const std::vector<Range>& ranges, const std::vector<Range>& blocks);
  std::size_t assign_buffers(std::vector<Piece>& pieces);
  std::shared_ptr<char> pin(std::size_t bytes) const;

  const int device_;
  std::vector<Buffer> buffers_;
  std::vector<Piece> pieces_;  // in address order
  bool in_flight_ = false;
};

}  // namespace rmm_ext
