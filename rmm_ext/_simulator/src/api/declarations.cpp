// The functions of simcuda.h that say what work does and read the clock. They are not CUDA calls.
#include "model/calls.hpp"
#include "model/memory/access.hpp"
#include "simcuda.h"

using namespace simcuda;

namespace {

const char* interned(const char* name) {
  static auto* names = new std::set<std::string, std::less<>>;
  auto found = names->find(name);
  return (found == names->end() ? names->emplace(name).first : found)->c_str();
}

std::vector<Access> read_accesses(std::span<const long> words, const char* name, Device* device) {
  std::vector<Access> accesses;
  for (auto word = words.begin(); word != words.end();) {
    Access access{CUdeviceptr(word[0]), size_t(word[1]), bool(word[2]), true, device, true, name};
    long axes = word[3];
    for (word += 4; axes--; word += 2) access.axes.push_back({word[0], word[1]});
    accesses.push_back(std::move(access));
  }
  return accesses;
}

}  // namespace

void simcuda_begin_op() { this_thread().launched = {}; }

void simcuda_declare(const char* name, int device, void* handle, double seconds, const long* words,
                     size_t count) {
  checked(name, [&] {
    Stream& stream = handle ? stream_of(static_cast<CUstream>(handle))
                            : *retain_for_runtime(device_at(device)).legacy_stream;
    Launched launched = this_thread().launched;
    if (launched.stream != stream.id) launched = {};
    auto accesses = read_accesses({words, count}, interned(name), stream.device);
    auto use_all = [accesses](Stream& target) {
      for (const Access& access : accesses) use(access, target);
    };
    // The op's own kernels and copies have been queued, and have paid part of its price.
    Nanoseconds rest = std::max(0l, modelled(seconds) - launched.duration);
    enqueue(stream, std::move(use_all), {modelled(price::dispatch), rest});
    if (stream.capture) check_branches(accesses, stream);
    if (launched.awaited) {
      announce({SIMCUDA_AWAIT_STREAM, stream.handle, 0, 0, 0});
      stream.clock.finish();
    }
    return 0;
  });
}

void simcuda_occupy(void* stream, long host_nanoseconds, long gpu_nanoseconds) {
  checked(__func__, [&] {
    return enqueue(runtime_stream(static_cast<CUstream>(stream)), {},
                   {host_nanoseconds, gpu_nanoseconds});
  });
}

long simcuda_clock() {
  return checked(__func__, [] { return keeps_time ? host_time : -1; });
}

long simcuda_stream_clock(void* handle) {
  return checked(__func__, [&] {
    Clock& clock = settled_clock(runtime_stream(static_cast<CUstream>(handle)));
    return keeps_time ? std::max(host_time, clock.end) : -1;
  });
}

void simcuda_listen(simcuda_listener function) {
  std::lock_guard guard{machine->lock};
  listener = function;
}
