// Which stacks hold a device's memory, from a sample of its blocks. The device's lock guards it.
#pragma once

#include "base/pointer_map.hpp"
#include "device/device.hpp"
#include "profile/sampling/sampler.hpp"
#include "profile/sampling/stack_reader.hpp"

namespace rmm_ext {

struct Origin;  // see profile/origin.hpp

// The live samples of one stack, client and region.
struct Tally {
  std::shared_ptr<const Stack> stack;
  Client client;
  const Region* region;
  std::size_t samples = 0;
  struct Sum {
    std::size_t bytes = 0;
    double blocks = 0;
  } exact{}, estimated{};  // of blocks that stand for themselves, and of the rest
  mutable std::shared_ptr<const Origin> origin{};  // once someone has asked
};

struct Sample {
  Tally* tally = nullptr;  // null if the block was not chosen
  std::size_t weight = 0;

  Event on(Event event) const noexcept {
    if (tally) event.stack = tally->stack;
    event.sampled_bytes = weight;
    return event;
  }
};

class Profile : public PerDevice<Profile> {
 public:
  // A line with 5% of the memory then has about 200 samples, and so errs by 7% at most, as a rule.
  static constexpr std::size_t samples_in_capacity = 4096;

  explicit Profile(int device) { sampler.set_interval(total_memory(device) / samples_in_capacity); }

  Sampler sampler;

  // On the allocating thread. The caller keeps the sample, and gives it back at the block's free.
  Sample add(const Request& request) noexcept {
    const std::size_t weight = sampler.weigh(request.bytes);
    return weight ? add_sample(request, weight) : Sample{};
  }
  void remove(const Sample& sample, std::size_t bytes) noexcept {
    if (sample.tally) remove_sample(sample, bytes);
  }

  // The same, for callers that have no record of their own to keep it in.
  Sample add_at(const void* ptr, const Request& request) noexcept;
  void remove_at(const void* ptr) noexcept;

  Event failure(const Request& request) noexcept;  // with this thread's stack

  void for_each_live(auto visit) const {
    for (const auto& [_, tally] : tallies_)
      if (tally.samples) visit(tally);
  }

  // Those from `add_at`, each with its block's address and bytes.
  void for_each_kept(auto visit) const {
    for (const auto& [ptr, kept] : kept_) visit(ptr, kept.second, kept.first);
  }

 private:
  Sample add_sample(const Request& request, std::size_t weight) noexcept;
  void remove_sample(const Sample& sample, std::size_t bytes) noexcept;
  Tally& tally_here(const Request& request);
  Tally& find_by_text(const Whereabouts& here, const void* key, const Request& request);

  StackReader reader_;
  std::unordered_map<std::uint64_t, Tally> tallies_;  // by the text of the stack
  PointerMap<Tally> by_fingerprint_;
  std::size_t fingerprints_ = 0;
  std::unordered_map<const void*, std::pair<Sample, std::size_t>> kept_;  // with the block's bytes
};

}  // namespace rmm_ext
