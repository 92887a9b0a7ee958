// The socket over which pages are passed between processes, and what is said on it.
//
// The receiver sends a handle. The owner answers with one Reply for each page, in order, each with
// the page's descriptor attached; or, at any point, with a Reply that holds an error. Once it has
// unmapped the pages, the receiver sends the handle again, marked, and gets an empty Reply.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

namespace rmm_ext::ipc {

inline constexpr std::uint64_t closed_mark =
    1;  // a bit of the handle's bytes, which are whole pages

struct Reply {
  std::uint64_t page_bytes;
  char error[248];
};

class Descriptor {
 public:
  explicit Descriptor(int number = -1) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  ~Descriptor();

  int get() const noexcept { return number_; }
  int release() noexcept { return std::exchange(number_, -1); }

 private:
  int number_;
};

// Each of these throws std::system_error. None but `accept_from` waits for longer than a minute.
Descriptor listen_on(std::uint64_t name);
Descriptor listen_on(const std::string& name);
Descriptor accept_from(int listener);  // refuses other users
Descriptor connect_to(std::uint64_t name);
pid_t process_behind(const Descriptor& socket);
void send(const Descriptor& socket, const void* data, std::size_t bytes, int attachment = -1);
Descriptor receive(const Descriptor& socket, void* data, std::size_t bytes);

}  // namespace rmm_ext::ipc
