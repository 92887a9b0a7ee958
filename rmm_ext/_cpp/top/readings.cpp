#include "top/readings.hpp"

#include <cmath>
#include <cstdio>
#include <thread>

#include "profile/explanation.hpp"

namespace rmm_ext::top {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t lines_listed = 10, ticks_kept = 180;
// Unasked, a device's lines are read so seldom that this takes 1/5000 of the time.
constexpr int rest_per_read = 5000;

std::string hexadecimal(char byte) {
  char digits[3];
  std::snprintf(digits, sizeof digits, "%02x", static_cast<unsigned char>(byte));
  return digits;
}

std::string json_text(const std::string& text) {
  std::string escaped = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\' || static_cast<unsigned char>(byte) < 0x20) {
      escaped += "\\u00" + hexadecimal(byte);
    } else {
      escaped += byte;
    }
  }
  return escaped + '"';
}

std::string member(const char* name, const std::string& json) {
  return std::string(", \"") + name + "\": " + json;
}

std::string member(const char* name, std::integral auto value) {
  return member(name, std::to_string(value));
}

std::string json_list(const auto& items, auto to_json) {
  std::string list = "[";
  for (const auto& item : items) {
    if (list.size() > 1) list += ", ";
    list += to_json(item);
  }
  return list + "]";
}

std::string line_json(const Line& line) {
  const auto place = [](const Frame& frame) { return json_text(place_of(frame)); };
  return "{\"place\": " + json_text(place_of(line)) + member("bytes", line.bytes) +
         member("blocks", line.blocks) + member("library", json_text(line.library)) +
         member("callers", json_list(line.callers, place)) + "}";
}

std::size_t seen_live_bytes(const Budget& budget) {
  return budget.torch_bytes + budget.other_bytes + budget.watched_bytes;
}

// The fields of rmm_ext.Stats. Of any resource but our pool, few are known.
std::string stats_json(const Pools& pools) {
  const Family* family = pools.members.newest();
  if (!family)
    return member("live_bytes", seen_live_bytes(pools.budget)) +
           member("torch_live_bytes", pools.budget.torch_bytes);
  const FamilyStats stats = pools.stats_of(*family);
  std::string json = member("resource", json_text("VirtualPoolMemoryResource"));
  if (family->maximum_bytes != unlimited) json += member("maximum_bytes", family->maximum_bytes);
  json += member("live_bytes", stats.live_bytes);
  json += member("peak_live_bytes", stats.peak_live_bytes);
  json += member("held_bytes", stats.held_bytes);
  json += member("peak_held_bytes", stats.peak_held_bytes);
  json += member("driver_calls", stats.driver_calls);
  json += member("page_moves", stats.page_moves);
  json += member("stream_waits", stats.stream_waits);
  json += member("host_waits", stats.host_waits);
  json += member("torch_live_bytes", stats.live_bytes - stats.other_live_bytes);
  json += member("failed_requests", stats.failed_requests);
  json += member("paused_bytes", stats.paused_bytes);
  json += member("host_copy_bytes", stats.host_copy_bytes);
  json += member("overflow_bytes", stats.overflow_bytes);
  return json;
}

}  // namespace

Readings::Readings() {
  for (int device = 0; device < device_count(); ++device) {
    std::string& digits = uuids_.emplace_back();
    for (const char byte : device_uuid(device)) digits += hexadecimal(byte);
  }
}

void Readings::visit(Clock::duration patience, auto visitor) {
  const auto deadline = Clock::now() + patience;
  for (int index = 0; index < std::ssize(uuids_); ++index) {
    Pools* pools = Pools::if_made(index);
    if (!pools) continue;
    bool is_locked = pools->device.try_lock();
    while (!is_locked && Clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
      is_locked = pools->device.try_lock();
    }
    if (!is_locked) continue;
    const Device::Guard guard(pools->device, std::adopt_lock);
    if (readings_.contains(index) || pools->members.newest() || seen_live_bytes(pools->budget))
      visitor(*pools, readings_[index]);
  }
}

void Readings::tick() {
  visit(20ms, [](Pools& pools, Reading& reading) {
    std::size_t low = seen_live_bytes(pools.budget);
    if (Family* family = pools.members.newest()) low = family->live.restart_low();
    reading.lows.push_back({Clock::now(), low});
    if (reading.lows.size() > ticks_kept) reading.lows.pop_front();
    if (Clock::now() >= reading.next_due) read(pools, reading);
  });
}

bool Readings::refresh() {
  for (auto& [_, reading] : readings_) reading.is_stale = true;
  visit(500ms, read);
  return std::ranges::none_of(readings_, [](const auto& entry) { return entry.second.is_stale; });
}

void Readings::read(Pools& pools, Reading& reading) {
  const auto start = Clock::now();
  const Profile& profile = Profile::of(pools.device.index);
  const Lines lines = find_lines(profile, resident_in(pools.members), lines_listed);
  reading.figures = stats_json(pools) + member("lines", json_list(lines.largest, line_json));
  reading.time = Clock::now();
  reading.is_stale = false;
  reading.next_due =
      start + std::min<Clock::duration>(rest_per_read * (reading.time - start), 1min);
}

// Live bytes swing with every step, so this compares their lowest points: in the last third of the
// ticks, and in the third before. The first third lets the start-up pass.
std::optional<double> Readings::growth_per_second(const std::deque<Low>& lows) {
  const std::ptrdiff_t third = std::ssize(lows) / 3;
  if (!third) return {};
  const auto late = lows.end() - third, early = late - third;
  const auto lowest = [&](auto first) {
    return double(std::ranges::min_element(first, first + third, {}, &Low::bytes)->bytes);
  };
  return (lowest(late) - lowest(early)) /
         std::chrono::duration<double>(late->time - early->time).count();
}

std::vector<int> Readings::devices() const {
  std::vector<int> found;
  for (const auto& [index, _] : readings_) found.push_back(index);
  return found;
}

std::string Readings::json(long rank) const {
  return json_list(readings_, [&](const auto& entry) {
    const auto& [index, reading] = entry;
    std::string json = "{\"uuid\": " + json_text(uuids_[index]) + member("device", index);
    json += reading.figures;
    const auto age = std::chrono::round<std::chrono::seconds>(Clock::now() - reading.time);
    if (reading.is_stale) json += member("stale_seconds", age.count());
    if (rank >= 0) json += member("rank", rank);
    if (const auto growth = growth_per_second(reading.lows))
      json += member("growth_bytes_per_second", std::llround(*growth));
    return json + "}";
  });
}

}  // namespace rmm_ext::top
