#pragma once

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

namespace rmm_ext {

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

inline void invariant(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("rmm_ext: broken invariant: ") + what);
}

[[noreturn, gnu::cold]] inline void throw_not_live(const void* ptr, const std::string& what) {
  std::ostringstream message;
  message << "rmm_ext: " << ptr << " is not a live " << what
          << ": it was freed already, or came from another allocator.";
  throw std::invalid_argument(message.str());
}

}  // namespace rmm_ext
