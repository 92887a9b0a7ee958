// Allocating threads append to a buffer; one thread of ours takes it to the disk. Plain writes,
// because a mapped file would turn a full disk or a truncation into SIGBUS in the training.
#include "trace/recorder.hpp"

#include <pthread.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "device/events.hpp"
#include "driver/context.hpp"
#include "trace/writer.hpp"

namespace rmm_ext::trace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t buffer_records = 1 << 17;                // 5.5 MiB, and there are two
constexpr auto write_period = std::chrono::milliseconds(100);  // what a killed job loses
constexpr auto patience = std::chrono::seconds(5);             // with a disk that hangs

// Few events have an origin, so those lie apart. A record's `origin` is its place among them.
struct Buffer {
  void reserve() {
    records.reserve(buffer_records);
    origins.reserve(buffer_records + 1);
    origins.resize(1);
  }

  std::uint32_t add(const Event& event) {
    if (!event.stack && !event.request.region) return 0;
    Origin origin{event.stack, event.request.region};
    if (origin != origins.back()) origins.push_back(std::move(origin));
    return static_cast<std::uint32_t>(origins.size() - 1);
  }

  void empty_into(Writer& writer) {
    for (const Record& record : records) writer.add_event(record, origins[record.origin]);
    records.clear();
    origins.resize(1);
  }

  std::vector<Record> records;
  std::vector<Origin> origins;
};

class Recorder {
 public:
  void describe(const std::string& path, const std::string& description, std::size_t keep_bytes) {
    std::lock_guard lock(mutex_);
    if (state_ == State::waiting) {
      path_ = path;
      keep_bytes_ = keep_bytes;
    }
    description_ = description;
  }

  void add(const Event& event) noexcept {
    std::unique_lock lock(mutex_);
    if (state_ == State::waiting) start();
    if (!has_room()) wait_for_room(lock);
    if (state_ != State::recording) return;

    auto time = now();
    auto device = static_cast<std::uint16_t>(event.device);
    used_.set(device);
    auto add_own_record = [&](Record::Kind kind) {
      const Request& request = event.request;
      double weight = event.sampled_bytes ? double(event.sampled_bytes) / double(request.bytes) : 0;
      buffer_.records.push_back({time, reinterpret_cast<std::uintptr_t>(event.ptr), request.bytes,
                                 reinterpret_cast<std::uintptr_t>(request.stream), device, kind,
                                 request.client == Client::torch,
                                 kind == Record::Kind::free ? 0 : buffer_.add(event),
                                 float(weight)});
    };
    // Held bytes rise before an allocation and fall after a free, so they stay above live bytes.
    if (event.kind == Event::Kind::freed) add_own_record(Record::Kind::free);
    if (std::exchange(held_[device], event.held_bytes) != event.held_bytes)
      buffer_.records.push_back({time, 0, event.held_bytes, 0, device, Record::Kind::held, 0});
    if (event.kind == Event::Kind::allocated) add_own_record(Record::Kind::allocate);
    bool failed = event.kind == Event::Kind::out_of_memory;
    if (failed) add_own_record(Record::Kind::out_of_memory);

    if ((failed || buffer_.records.size() >= buffer_records / 2) && !std::exchange(urgent_, true))
      work_.notify_one();
  }

  void add_step() {
    std::unique_lock lock(mutex_);
    for (std::uint16_t device = 0; device < max_devices; ++device) {
      if (!used_.test(device)) continue;
      if (!has_room()) wait_for_room(lock);
      if (state_ != State::recording) return;
      buffer_.records.push_back({now(), 0, 0, 0, device, Record::Kind::step, 1});
    }
  }

  void finish() {
    std::unique_lock lock(mutex_);
    if (state_ == State::waiting) state_ = State::stopped;
    if (state_ != State::recording) return;
    state_ = State::finishing;
    urgent_ = true;
    work_.notify_one();
    if (!progress_.wait_for(lock, patience, [&] { return state_ == State::stopped; }))
      give_up("the disk does not answer");
  }

 private:
  enum class State { waiting, recording, finishing, stopped };

  // Read under the lock, so that times never go backwards in the file.
  std::uint64_t now() const {
    return static_cast<std::uint64_t>(std::chrono::nanoseconds(Clock::now() - origin_).count());
  }

  bool has_room() const { return buffer_.records.size() + 2 <= buffer_records; }

  void wait_for_room(std::unique_lock<std::mutex>& lock) {
    // A trace with a gap would give wrong totals, so events are never dropped.
    auto can_go_on = [&] { return has_room() || state_ != State::recording; };
    if (!progress_.wait_for(lock, patience, can_go_on)) give_up("the disk does not answer");
  }

  void start() noexcept try {
    buffer_.reserve();
    // The thread inherits a full mask, which leaves signals to the program.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const ScopeExit restore{[&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); }};
    std::thread([this] { write_until_stopped(); }).detach();
    state_ = State::recording;
  } catch (const std::exception& error) {
    give_up(error.what());
  }

  void write_until_stopped() noexcept try {
    pthread_setname_np(pthread_self(), "rmm_ext trace");
    Buffer taken;
    taken.reserve();
    Writer writer(path_, keep_bytes_);
    for (State state = State::recording; state == State::recording;) {
      std::string description;
      {
        std::lock_guard lock(mutex_);
        state = state_;
        std::swap(taken, buffer_);
        description.swap(description_);
        urgent_ = false;
      }
      progress_.notify_all();
      if (!description.empty()) writer.add_description(description);
      taken.empty_into(writer);
      if (state == State::finishing) writer.finish();
      writer.flush();

      std::unique_lock lock(mutex_);
      if (state == State::recording)
        work_.wait_for(lock, write_period, [&] { return urgent_; });
      else
        stop();
    }
  } catch (const std::exception& error) {
    std::lock_guard lock(mutex_);
    give_up(error.what());
  }

  void give_up(const char* reason) noexcept {
    if (state_ != State::stopped)
      std::fprintf(stderr,
                   "rmm_ext: warning: stopped recording to %s: %s. The program goes on, and what "
                   "was written still opens.\n",
                   path_.c_str(), reason);
    stop();
  }

  void stop() noexcept {
    state_ = State::stopped;
    progress_.notify_all();
  }

  const Clock::time_point origin_ = Clock::now();
  std::mutex mutex_;
  std::condition_variable work_;      // wakes the writer
  std::condition_variable progress_;  // wakes those who wait for it
  State state_ = State::waiting;
  bool urgent_ = false;
  std::string path_;            // fixed once the writer runs
  std::size_t keep_bytes_ = 0;  // the same
  std::string description_;     // empty once written
  Buffer buffer_;
  std::array<std::size_t, max_devices> held_{};
  DeviceSet used_;
};

Recorder& recorder() {
  static auto* instance = new Recorder;  // leaked: frees still arrive while statics are destroyed
  return *instance;
}

void on_event(const Event& event) noexcept {
  if (!in_forked_child()) recorder().add(event);
}

}  // namespace

void record(const std::string& path, const std::string& description_json, std::size_t keep_bytes) {
  if (in_forked_child()) return;
  recorder().describe(path, description_json, keep_bytes);
  add_listener(on_event);
}

void mark_step() {
  if (!in_forked_child()) recorder().add_step();
}

void finish() {
  if (in_forked_child()) return;
  remove_listener(on_event);
  recorder().finish();
}

}  // namespace rmm_ext::trace
