// Runs seeds one after another, each in a fork, and prints what they did as JSON.
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "scenario.hpp"

namespace {

constexpr char usage[] =
    "usage: program.py [plain|address|thread] [--first SEED] [--seeds COUNT] [--operations EACH] "
    "[--threads COUNT]\n"
    "                  [--faults 0|1] [--regions 0|1] [--crossings 0|1] [--verbose 0|1] "
    "[--mutation NAME] [--planted "
    "NAME]\n";

void print(const model::Tally& tally) {
  std::printf("{\"driver\": {");
  const char* separator = "";
  const auto print_calls = [&](const char* symbol, long calls, long failures) {
    if (!calls) return;
    std::printf("%s\n  \"%s\": {\"calls\": %ld, \"failures\": %ld}", std::exchange(separator, ","),
                symbol, calls, failures);
  };
#define MODEL_PRINT(member, symbol, ...) \
  print_calls(symbol, tally.member##_calls, tally.member##_failures);
  RMM_EXT_DRIVER_FUNCTIONS(MODEL_PRINT)
#undef MODEL_PRINT
  std::printf("}");
#define MODEL_PRINT(name) std::printf(",\n\"" #name "\": %ld", tally.name);
  MODEL_EVENTS(MODEL_PRINT)
#undef MODEL_PRINT
  std::printf("}\n");
}

}  // namespace

int main(int count, char** words) {
  model::Plan plan;
  long seeds = 1;
  for (int i = 1; i < count; i += 2) {
    const std::string name = i + 1 < count ? words[i] : "";
    const long number = i + 1 < count ? std::atol(words[i + 1]) : 0;
    if (name == "--first") {
      plan.seed = number;
    } else if (name == "--seeds" && number > 0) {
      seeds = number;
    } else if (name == "--operations" && number > 0) {
      plan.operations = number;
    } else if (name == "--threads" && number > 0) {
      plan.threads = number;
    } else if (name == "--faults") {
      plan.faults = number;
    } else if (name == "--regions") {
      plan.pauses = number;
    } else if (name == "--crossings") {
      plan.crosses = number;
    } else if (name == "--verbose") {
      model::verbose = number;
    } else if (name == "--mutation") {
      plan.mutation = words[i + 1];
    } else if (name == "--planted") {
      model::planted = words[i + 1];
    } else {
      return std::fputs(usage, stderr), 2;
    }
  }

  model::tally = static_cast<model::Tally*>(mmap(
      nullptr, sizeof(model::Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (; seeds--; ++plan.seed) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);  // a deadlock fails too
      model::run(plan);
      return 0;
    }
    int status = -1;
    waitpid(child, &status, 0);
    if (WIFSIGNALED(status)) psignal(WTERMSIG(status), "the program was killed");
    if (status) return std::fprintf(stderr, "seed %lu failed\n", plan.seed), 1;
  }
  print(*model::tally);
}
