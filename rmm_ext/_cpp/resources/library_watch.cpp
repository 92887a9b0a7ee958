#include "resources/library_watch.hpp"

#include <link.h>

#include <atomic>
#include <cstring>
#include <stdexcept>

#include "base/lifetime.hpp"

namespace rmm_ext::library_watch {
namespace {

struct Watch {
  std::string part;
  std::string (*found)();
  unsigned long long loads_seen = 0;  // guarded by the loader's lock
};

std::atomic<Watch*> watch;  // never destroyed, since other threads may be looking

}  // namespace

void start(const std::string& part, std::string (*found)()) { watch = new Watch{part, found}; }

bool has_appeared() noexcept {
  enum { go_on, unchanged, appeared };
  struct Search {
    Watch* watch;
    unsigned long long loads = 0;
  } search{watch.load(std::memory_order_acquire)};
  const auto look = [](dl_phdr_info* file, std::size_t, void* data) -> int {
    auto& [watch, loads] = *static_cast<Search*>(data);
    if (!loads && std::exchange(watch->loads_seen, file->dlpi_adds) == file->dlpi_adds)
      return unchanged;
    loads = file->dlpi_adds;
    if (!std::strstr(file->dlpi_name, watch->part.c_str())) return go_on;
    watch->loads_seen = 0;  // so that other threads find it too, until it has been dealt with
    return appeared;
  };
  return search.watch && dl_iterate_phdr(look, &search) == appeared;
}

void report() {
  const Watch* current = watch.load();
  if (!current || phase != Phase::running) return;
  const std::string refusal = current->found();
  watch = nullptr;
  if (!refusal.empty()) throw std::runtime_error(refusal);
}

}  // namespace rmm_ext::library_watch
