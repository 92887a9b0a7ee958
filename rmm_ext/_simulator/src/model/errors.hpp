// The two ways for a call to fail: refused, as a correct program can be, or against the rules.
#pragma once

#include <cuda.h>

#include <cstdio>
#include <string>

namespace simcuda {

// The runtime gives the same numbers as the driver to every status that is used here.
struct Failure {
  CUresult status;
  const char* broken_rule;
};

[[noreturn]] inline void refuse(CUresult status) { throw Failure{status, nullptr}; }

// What NVIDIA's documentation demands of the caller. Breaking it also fails the test.
inline void require(bool kept, CUresult status, const char* broken_rule) {
  if (!kept) throw Failure{status, broken_rule};
}

inline void require(bool kept, const char* broken_rule) {
  require(kept, CUDA_ERROR_INVALID_VALUE, broken_rule);
}

struct Violations {
  long count = 0;
  bool expected = false;
  std::string expected_text;

  void report(const char* function, const char* rule) {
    std::string line = std::string{function} + ": " + rule + "\n";
    if (expected) {
      expected_text += line;
      return;
    }
    ++count;
    fprintf(stderr, "simcuda: %s", line.c_str());
    // The caller may swallow the status, or be a subprocess: the test harness reads this file.
    const char* folder = getenv("SIMCUDA_MACHINE");
    if (FILE* log = folder ? fopen((std::string{folder} + "/violations").c_str(), "a") : nullptr) {
      fputs(line.c_str(), log);
      fclose(log);
    }
  }
};

}  // namespace simcuda
