#include "ipc/channel.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace rmm_ext::ipc {
namespace {

[[noreturn]] void fail(int error, const char* call) {
  throw std::system_error(error == EAGAIN ? ETIMEDOUT : error, std::generic_category(), call);
}

template <class Call>
auto checked(const char* name, Call call) {
  for (;;) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) fail(errno, name);
  }
}

std::string text_of(std::uint64_t name) {
  char text[32];
  std::snprintf(text, sizeof text, "rmm_ext-%016" PRIx64, name);
  return text;
}

// An abstract name, which leaves no file behind when the process dies.
struct Address {
  explicit Address(const std::string& name) {
    const std::size_t length = name.copy(un.sun_path + 1, sizeof un.sun_path - 1);
    bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&un); }

  sockaddr_un un{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t bytes;
};

struct Message : msghdr {
  Message(const void* data, std::size_t bytes) : msghdr{}, part{const_cast<void*>(data), bytes} {
    msg_iov = &part;
    msg_iovlen = 1;
    msg_control = control;
    msg_controllen = sizeof control;
  }

  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

Descriptor open_socket() {
  return Descriptor(
      checked("socket", [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); }));
}

void limit_waits(const Descriptor& socket, time_t seconds) {
  const timeval limit{.tv_sec = seconds, .tv_usec = 0};
  for (int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    checked("setsockopt",
            [&] { return setsockopt(socket.get(), SOL_SOCKET, option, &limit, sizeof limit); });
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  checked("getsockopt",
          [&] { return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes); });
  return peer;
}

void require_same_user(const Descriptor& socket) {
  if (peer_of(socket).uid != geteuid()) fail(EACCES, "the other process belongs to another user");
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor listen_on(std::uint64_t name) { return listen_on(text_of(name)); }

Descriptor listen_on(const std::string& name) {
  Descriptor socket = open_socket();
  const Address address(name);
  checked("bind", [&] { return bind(socket.get(), address.get(), address.bytes); });
  checked("listen", [&] { return listen(socket.get(), SOMAXCONN); });
  return socket;
}

Descriptor accept_from(int listener) {
  Descriptor socket(
      checked("accept", [&] { return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC); }));
  require_same_user(socket);
  limit_waits(socket, 20);  // shorter than a receiver's, so one that is stuck fails no other
  // Descriptors in flight count against our limit of open files.
  const int buffer_bytes = 16 * 1024;
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
  return socket;
}

Descriptor connect_to(std::uint64_t name) {
  Descriptor socket = open_socket();
  limit_waits(socket, 60);
  const Address address(text_of(name));
  checked("connect", [&] { return connect(socket.get(), address.get(), address.bytes); });
  require_same_user(socket);
  return socket;
}

pid_t process_behind(const Descriptor& socket) { return peer_of(socket).pid; }

void send(const Descriptor& socket, const void* data, std::size_t bytes, int attachment) {
  Message message(data, bytes);
  if (attachment >= 0) {
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof attachment);
    std::memcpy(CMSG_DATA(header), &attachment, sizeof attachment);
  } else {
    message.msg_control = nullptr;
    message.msg_controllen = 0;
  }
  checked("sendmsg", [&] { return sendmsg(socket.get(), &message, MSG_NOSIGNAL); });
}

Descriptor receive(const Descriptor& socket, void* data, std::size_t bytes) {
  Message message(data, bytes);
  const auto received =
      checked("recvmsg", [&] { return recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC); });
  int number = -1;
  if (cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS)
    std::memcpy(&number, CMSG_DATA(header), sizeof number);
  Descriptor attachment(number);
  if (message.msg_flags & MSG_CTRUNC) fail(EMFILE, "recvmsg");
  if (received == 0) fail(ECONNRESET, "recvmsg");
  if (static_cast<std::size_t>(received) != bytes || message.msg_flags & MSG_TRUNC)
    fail(EPROTO, "recvmsg");
  return attachment;
}

}  // namespace rmm_ext::ipc
