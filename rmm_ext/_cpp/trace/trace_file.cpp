#include "trace/trace_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

// From zlib, which Python needs too. Its header is often not installed.
extern "C" unsigned long crc32(unsigned long crc, const void* data, unsigned bytes);

namespace rmm_ext::trace {
namespace {

constexpr std::uint32_t version = 3;
// A chunk that is cut off is lost whole, so keep them small.
constexpr std::size_t events_per_chunk = 4096;

std::uint32_t checksum(std::string_view data) {
  return std::uint32_t(crc32(0, data.data(), unsigned(data.size())));
}

void append(std::string& bytes, const auto& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_texts(std::string& bytes, const std::string& first, const std::string& second) {
  bytes.append(first.c_str()).append(1, '\0').append(second);
}

}  // namespace

TraceFile::TraceFile(const std::string& path) : unwritten_("\x89RMMTRACE\r\n\n") {
  append(unwritten_, version);
  descriptor_ = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
}

TraceFile::~TraceFile() { ::close(descriptor_); }

void TraceFile::add_past(std::span<const Stretch> past) {
  add_chunk("PAST", {reinterpret_cast<const char*>(past.data()), past.size_bytes()});
}

void TraceFile::add_event(Record record, const Origin& origin) {
  record.origin = number_of(origin);
  append(events_, record);
  if (events_.size() == events_per_chunk * sizeof record) flush();
}

void TraceFile::add_end() {
  close_events();
  add_chunk("DONE", {});
}

void TraceFile::flush() {
  close_events();
  while (!unwritten_.empty()) {
    ssize_t written = ::write(descriptor_, unwritten_.data(), unwritten_.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw std::system_error(errno, std::generic_category());
    unwritten_.erase(0, static_cast<std::size_t>(written));
    written_ += static_cast<std::size_t>(written);
  }
}

std::uint32_t TraceFile::number_of(const Origin& origin) {
  const auto& [stack, region] = origin;
  if (!stack && !region) return 0;
  auto next = static_cast<std::uint32_t>(origins_.size() + 1);
  auto [entry, is_new] = origins_.try_emplace({stack ? stack->id : 0, region}, next);
  if (is_new) {
    std::string payload;
    append(payload, static_cast<std::uint32_t>(stack ? stack->frames.size() : 0));
    if (stack)
      for (const auto& frame : stack->frames) append(payload, number_of(*frame));
    append_texts(payload, stack ? stack->node : "", region ? region->name : "");
    add_chunk("ORGN", payload);
  }
  return entry->second;
}

std::uint32_t TraceFile::number_of(const Frame& frame) {
  auto [entry, is_new] = frames_.try_emplace(frame.id, static_cast<std::uint32_t>(frames_.size()));
  if (is_new) {
    std::string payload;
    append(payload, static_cast<std::uint32_t>(frame.line > 0 ? frame.line : 0));
    append_texts(payload, frame.file, frame.function);
    add_chunk("FRAM", payload);
  }
  return entry->second;
}

void TraceFile::close_events() {
  if (!events_.empty()) add_chunk("EVTS", events_);
  events_.clear();
}

void TraceFile::add_chunk(std::string_view tag, std::string_view payload) {
  std::string header(tag);
  append(header, static_cast<std::uint32_t>(payload.size()));
  append(header, checksum(payload));
  append(header, checksum(header));
  unwritten_.append(header).append(payload);
}

}  // namespace rmm_ext::trace
