#include "top/server.hpp"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "ipc/channel.hpp"
#include "top/readings.hpp"

namespace rmm_ext::top {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t packet_bytes = 8192;  // which the channel's buffer has room for

std::atomic<long> own_rank{-1};
std::atomic<bool> is_explaining{false};

void send_text(const ipc::Descriptor& client, const std::string& text) {
  const std::string_view whole(text.c_str(), text.size() + 1);
  for (std::size_t at = 0; at < whole.size(); at += packet_bytes) {
    const std::string_view packet = whole.substr(at, packet_bytes);
    ipc::send(client, packet.data(), packet.size());
  }
}

// Waiting for the GIL may take for ever, so this has a thread of its own.
void explain_to(ipc::Descriptor client, std::vector<int> devices, Explainer explainer) {
  const ScopeExit done{[] { is_explaining = false; }};
  try {
    if (phase == Phase::running) send_text(client, explainer(devices));
  } catch (const std::exception&) {  // the client has left
  }
}

void answer(ipc::Descriptor client, Readings& readings, Explainer explainer) {
  char question = 0;
  ipc::receive(client, &question, sizeof question);
  const bool is_fresh = readings.refresh();
  send_text(client, readings.json(own_rank));
  if (question != 'e' || !is_fresh || is_explaining.exchange(true)) return;
  std::thread(explain_to, std::move(client), readings.devices(), explainer).detach();
}

void run(int listener, Readings readings, Explainer explainer) {
  pthread_setname_np(pthread_self(), "rmm_ext-top");
  for (auto next_tick = Clock::now() + Readings::period; phase == Phase::running;) {
    try {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_tick - Clock::now());
      pollfd waiting{.fd = listener, .events = POLLIN, .revents = 0};
      if (left <= 0ms) {
        next_tick = Clock::now() + Readings::period;
        readings.tick();
      } else if (poll(&waiting, 1, int(left.count())) > 0) {
        if (waiting.revents != POLLIN) return;  // the program has closed every descriptor
        answer(ipc::accept_from(listener), readings, explainer);
      }
    } catch (const std::exception&) {
      std::this_thread::sleep_for(10ms);  // for errors that last
    }
  }
}

void start(Explainer explainer) {
  const std::string name = "rmm_ext-top-" + std::to_string(geteuid()) + "-" +
                           std::to_string(getpid()) + "-" + std::to_string(std::random_device()());
  ipc::Descriptor listener = ipc::listen_on(name);
  // The threads inherit a full mask, which leaves signals to the program.
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const ScopeExit restore{[&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); }};
  std::thread(run, listener.get(), Readings(), explainer).detach();
  // A fork, such as a DataLoader's worker, must not keep the name of a job that has died.
  static int inherited = listener.release();
  pthread_atfork(nullptr, nullptr, [] { close(std::exchange(inherited, -1)); });
}

}  // namespace

void serve(long rank, Explainer explainer) noexcept try {
  static std::atomic<bool> has_started{false};
  own_rank = rank;
  if (!in_forked_child() && !has_started.exchange(true)) start(explainer);
} catch (const std::exception&) {
}

}  // namespace rmm_ext::top
