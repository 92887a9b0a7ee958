// Failures that a test has ordered.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "model/settings.hpp"

namespace simcuda {

// "cuMemGetInfo_v2" and "cuMemGetInfo" are one function to a test.
inline std::string without_version(std::string name) {
  size_t size = name.size();
  if (size > 3 && name.compare(size - 3, 2, "_v") == 0) name.resize(size - 3);
  return name;
}

class Faults {
 public:
  // From its `nth` next call, `function` ("*" for any) fails `times` times.
  void add(const std::string& function, long nth, int status, long times) {
    faults_.push_back({without_version(function), nth, CUresult(status), times});
    armed_ = true;
  }

  // "name:nth[:status]", separated by commas.
  void add_from_environment() {
    const char* list = getenv("SIMCUDA_FAIL");
    for (const auto& entry : split(list ? list : "", ',')) {
      auto fields = split(entry, ':');
      auto number = [&](size_t i, long fallback) {
        return i < fields.size() ? atol(fields[i].c_str()) : fallback;
      };
      if (!fields.empty()) add(fields[0], number(1, 1), number(2, CUDA_ERROR_OUT_OF_MEMORY), 1);
    }
  }

  long clear() {
    long pending = faults_.size();
    faults_.clear();
    armed_ = false;
    return pending;
  }

  bool armed() const { return armed_.load(std::memory_order_relaxed); }

  // What the call is to return in place of doing its work, which may even be success.
  std::optional<CUresult> on_call(const std::string& function) {
    std::optional<CUresult> status;
    for (auto& fault : faults_) {
      if ((fault.function != function && fault.function != "*") || --fault.countdown > 0) continue;
      status = fault.status;
      --fault.times;
    }
    std::erase_if(faults_, [](const Fault& fault) { return fault.times <= 0; });
    armed_ = !faults_.empty();
    return status;
  }

  std::atomic<CUresult> sticky{CUDA_SUCCESS};

 private:
  struct Fault {
    std::string function;
    long countdown;
    CUresult status;
    long times;
  };
  std::vector<Fault> faults_;
  std::atomic<bool> armed_{false};
};

}  // namespace simcuda
