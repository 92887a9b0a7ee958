// Which frame of a stack is the user's, and which library asked. Only paths decide, so the stack
// may come from another machine.
//
// The core needs this in an out-of-memory error, where it cannot take the GIL. `rmm-ext report`
// needs it where RMM is not installed. So both compile this header, which depends on neither.
#pragma once

#include <regex.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "profile/sampling/stack.hpp"

namespace rmm_ext::site_rules {

// POSIX patterns. The first that matches a file gives its package: this name, or else its group.
constexpr std::pair<const char*, std::string_view> package_patterns[] = {
    {R"(/rmm/allocators/(cupy|numba)\.py$)", ""},
    {"-packages/numba_cuda/", "numba"},
    {"^.*/site-packages/([^/.]+)", ""},
    {"^.*/dist-packages/([^/.]+)", ""},
    {R"(/lib(64)?/python3\.[0-9]+t?/|^<frozen )", "python"},
    {"/bin/[^/.]+$", "python"},  // the script that starts an installed program
    {R"(/torchinductor_[^/]*/|/[a-z0-9]{2}/c[a-z0-9]{51}\.py$|^<eval_with_key>)", "torch"},
    // Checkouts, as in an editable install.
    {"/torch/(nn|autograd|optim|cuda|distributed|fx|_dynamo|_inductor|_functorch)/", "torch"},
    {R"(/torch/(_tensor|_ops|_compile|functional|serialization)\.py$)", "torch"},
    {"/rmm_ext/(_[a-z]+|allocators|distributed)/", "rmm_ext"},
};
// These allocate for their callers.
constexpr std::string_view array_libraries[] = {"torch", "cupy",    "cupyx", "numba", "cudf",
                                                "cuml",  "cugraph", "cuvs",  "triton"};
constexpr std::string_view plumbing[] = {"python",    "rmm",  "rmm_ext", "pylibcudf",
                                         "pylibraft", "cuda", "nvtx",    "wrapt"};

class Packages {
 public:
  Packages() {
    for (std::size_t rule = 0; rule < compiled_.size(); ++rule)
      if (regcomp(&compiled_[rule], package_patterns[rule].first, REG_EXTENDED)) std::abort();
  }

  std::string of(const std::string& file) {
    std::lock_guard guard(lock_);
    if (const auto known = by_file_.find(file); known != by_file_.end()) return known->second;
    if (by_file_.size() == 4096) by_file_.clear();
    return by_file_[file] = match(file);
  }

 private:
  std::string match(std::string path) const {
    std::ranges::replace(path, '\\', '/');
    for (std::size_t rule = 0; rule < compiled_.size(); ++rule) {
      regmatch_t groups[2];
      if (regexec(&compiled_[rule], path.c_str(), 2, groups, 0)) continue;
      if (const auto name = package_patterns[rule].second; !name.empty()) return std::string(name);
      return path.substr(groups[1].rm_so, groups[1].rm_eo - groups[1].rm_so);
    }
    return {};
  }

  std::mutex lock_;  // no other is taken under it
  std::array<regex_t, std::size(package_patterns)> compiled_;
  std::unordered_map<std::string, std::string> by_file_;
};

inline Packages& packages = *new Packages;

// Empty for the user's own code.
inline std::string package_of(const std::string& file) { return packages.of(file); }

inline int distance_from_user(const Frame& frame) {
  const std::string package = package_of(frame.file);
  if (package.empty()) return 0;
  if (std::ranges::count(plumbing, package)) return 2;
  return std::ranges::count(array_libraries, package) ? 2 : 1;
}

// The index of the innermost frame that is nearest to the user's own code. The frames are innermost
// first, and there is at least one.
std::size_t site_index(const auto& frames) {
  // What runs inside __torch_dispatch__ carries out an operator, whoever wrote it.
  std::size_t first = frames.size();
  while (first > 0 && frames[first - 1].function != "__torch_dispatch__") --first;
  if (first == frames.size()) first = 0;
  const auto nearest =
      std::ranges::min_element(frames.begin() + first, frames.end(), {}, distance_from_user);
  return nearest - frames.begin();
}

// For a block that is not PyTorch's: the library that called RMM, or "rmm" if the user did.
std::string caller_of_rmm(const auto& frames) {
  for (const Frame& frame : frames) {
    std::string package = package_of(frame.file);
    if (package.empty()) break;
    if (!std::ranges::count(plumbing, package)) return package;
  }
  return "rmm";
}

}  // namespace rmm_ext::site_rules
