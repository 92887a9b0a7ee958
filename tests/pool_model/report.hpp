// How the model complains, and how it keeps out of the thread sanitizer's sight.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string_view>

#ifdef __SANITIZE_THREAD__
extern "C" {
void AnnotateIgnoreSyncBegin(const char*, int);
void AnnotateIgnoreSyncEnd(const char*, int);
void AnnotateIgnoreWritesBegin(const char*, int);
void AnnotateIgnoreWritesEnd(const char*, int);
}
#endif

namespace model {

inline std::string_view planted;  // the bug that is on: see planted_bugs.py
inline std::uint64_t current_seed;
inline bool is_planted(std::string_view bug) { return planted == bug; }
inline bool forces_rare_cases() { return current_seed % 3 == 1; }
inline thread_local long current_operation;

[[noreturn]] inline void violation(std::string_view what) {
  std::fprintf(stderr, "violation: %.*s (seed %lu, operation %ld)\n", int(what.size()), what.data(),
               current_seed, current_operation);
  _exit(1);
}

inline void require(bool holds, std::string_view otherwise) {
  if (!holds) violation(otherwise);
}

// With --verbose, says what the program does.
inline bool verbose;
template <class... Values>
void narrate(const char* format, Values... values) {
  if (!verbose) return;
  std::fprintf(stderr, "%ld: ", current_operation);
  std::fprintf(stderr, format, values...);
}

// The one lock over the model. The thread sanitizer must not see it, or it would order every
// thread's calls and hide the pool's races; so it must not see what the lock guards either.
class Locked {
 public:
  Locked() {
#ifdef __SANITIZE_THREAD__
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);  // and reads
#endif
    mutex_.lock();
    ++depth;
  }
  ~Locked() {
    --depth;
    mutex_.unlock();
#ifdef __SANITIZE_THREAD__
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
#endif
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

  static inline thread_local int depth = 0;

 private:
  static inline std::recursive_mutex mutex_;
};

}  // namespace model
