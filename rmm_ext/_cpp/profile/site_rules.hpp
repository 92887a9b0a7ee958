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
#include <optional>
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
    {R"(/rmm_ext/((_[a-z]+|allocators|distributed)/|(__init__|__main__|mr)\.py$))", "rmm_ext"},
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

// Whose code a frame is, nearest to the user first. A framework is any other installed package.
enum class Author { user, framework, plumbing, rmm_ext };

inline Author author_of(const Frame& frame) {
  const std::string package = package_of(frame.file);
  if (package.empty()) return Author::user;
  if (package == "rmm_ext") return Author::rmm_ext;
  const bool allocates_for_others =
      std::ranges::count(plumbing, package) || std::ranges::count(array_libraries, package);
  return allocates_for_others ? Author::plumbing : Author::framework;
}

// What runs inside __torch_dispatch__ carries out an operator, whoever wrote it, so it is skipped.
auto first_to_blame(const auto& frames) {
  auto first = frames.end();
  while (first != frames.begin() && first[-1].function != "__torch_dispatch__") --first;
  return first;
}

// The index of the innermost frame that is nearest to the user's own code, if any can be blamed.
// The frames are innermost first.
std::optional<std::size_t> site_index(const auto& frames) {
  const auto site = std::ranges::min_element(first_to_blame(frames), frames.end(), {}, author_of);
  if (site == frames.end() || author_of(*site) == Author::rmm_ext) return {};
  return site - frames.begin();
}

// The innermost frame of a framework that the site called, such as a line of an installed model.
std::optional<std::size_t> model_index(const auto& frames) {
  const auto site = site_index(frames);
  if (!site) return {};
  const auto end = frames.begin() + *site;
  const auto model = std::ranges::find(first_to_blame(frames), end, Author::framework, author_of);
  if (model == end) return {};
  return model - frames.begin();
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
