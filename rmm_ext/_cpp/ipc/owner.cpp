// The side that owns the pages: a thread, started by the first tensor sent, that hands them out.
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <random>
#include <thread>

#include "ipc/channel.hpp"
#include "ipc/ipc.h"
#include "pools/pausing/openings.hpp"
#include "pools/pools.hpp"

namespace rmm_ext::ipc {
namespace {

Descriptor export_page(int device, const Page& page) {
  int number = -1;
  driver().export_handle.checked(device, &number, page.handle,
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0ULL);
  return Descriptor(number);
}

std::uint64_t random_word() {
  std::random_device source;
  return std::uint64_t{source()} << 32 | source();
}

class Server {
 public:
  static const rmm_ext_ipc_handle& identity() {
    static const Server& server = *new Server;  // its thread runs until the process ends
    return server.identity_;
  }

 private:
  Server() {
    identity_.socket = random_word();
    for (auto& word : identity_.secret) word = random_word();
    Descriptor listener = listen_on(identity_.socket);
    std::thread([this, number = listener.get()] { serve(number); }).detach();
    // A fork that kept the socket would make receivers wait for an owner that has died.
    static const int inherited = listener.release();
    pthread_atfork(nullptr, nullptr, [] {
      static bool closed = false;  // a fork's fork may have reused the number
      if (!std::exchange(closed, true)) close(inherited);
    });
  }

  [[noreturn]] void serve(int listener) const {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), "rmm_ext-ipc");
    for (;;) {
      try {
        answer(accept_from(listener));
      } catch (const std::exception&) {
        // The receiver reports the broken exchange. The pause is for errors that last.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  }

  void answer(const Descriptor& receiver) const {
    rmm_ext_ipc_handle request;
    receive(receiver, &request, sizeof request);
    if ((request.secret[0] ^ identity_.secret[0]) | (request.secret[1] ^ identity_.secret[1]))
      return;
    const openings::Opening opening{{request.address, request.bytes & ~closed_mark},
                                    process_behind(receiver)};
    if (request.bytes & closed_mark) {
      openings::remove(opening);
      const Reply done{};
      return send(receiver, &done, sizeof done);
    }
    openings::add(opening);  // first, so that no pause comes between it and the export
    try {
      send_pages(receiver, request);
    } catch (const std::exception& error) {
      Reply reply{};
      std::snprintf(reply.error, sizeof reply.error, "%s", error.what());
      send(receiver, &reply, sizeof reply);
    }
  }

  static void send_pages(const Descriptor& receiver, const rmm_ext_ipc_handle& request) {
    const auto* start = reinterpret_cast<const void*>(request.address);
    std::uint64_t next = request.address;
    if (const int device = Pools::device_of(start); device >= 0) {
      const DriverScope scope(device);
      for (const Page& page : Pools::of(device).export_pages(start, request.bytes)) {
        if (page.address != next) break;
        const Reply reply{.page_bytes = page.bytes, .error = {}};
        send(receiver, &reply, sizeof reply, export_page(device, page).get());
        next = page.end();
      }
    }
    if (next != request.address + request.bytes)
      throw std::runtime_error(
          "its memory has been freed, or paused since it was sent; each copy sent can be received "
          "once");
  }

  rmm_ext_ipc_handle identity_{};
};

}  // namespace
}  // namespace rmm_ext::ipc

using namespace rmm_ext;

size_t rmm_ext_ipc_share(int device, void* ptr, size_t bytes, rmm_ext_ipc_handle* handle) {
  const std::vector<Page> pages = Pools::of(device).export_pages(ptr, bytes);
  if (pages.empty()) throw std::invalid_argument("This memory is not in one of rmm_ext's pools.");
  *handle = ipc::Server::identity();
  handle->address = pages.front().address;
  handle->bytes = pages.back().end() - pages.front().address;
  return reinterpret_cast<std::uintptr_t>(ptr) - pages.front().address;
}

void* rmm_ext_ipc_allocation_base(int device, void* ptr) {
  const ScopedContext context(device);
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  if (driver().address_range(&base, &bytes, reinterpret_cast<CUdeviceptr>(ptr))) return nullptr;
  return reinterpret_cast<void*>(base);
}
