#include "profile/sampling/profile.hpp"

namespace rmm_ext {
namespace {

// More than a step of a large model has. After that many, what holds no memory is forgotten.
constexpr std::size_t most_fingerprints = 1 << 14;

std::uint64_t with_request(std::uint64_t hash, const Request& request) noexcept {
  return mix(hash, std::uintptr_t(request.region) + std::uintptr_t(request.client));
}

}  // namespace

inline Tally& Profile::tally_here(const Request& request) {
  const Whereabouts here;
  const std::uint64_t key = with_request(here.fingerprint, request) | 1;
  Tally* const known = by_fingerprint_.find(reinterpret_cast<const void*>(key));
  return known ? *known : find_by_text(here, reinterpret_cast<const void*>(key), request);
}

[[gnu::noinline]] Tally& Profile::find_by_text(const Whereabouts& here, const void* key,
                                               const Request& request) {
  if (++fingerprints_ > most_fingerprints) {
    by_fingerprint_ = {};
    std::erase_if(tallies_, [](const auto& id_and_tally) { return !id_and_tally.second.samples; });
    fingerprints_ = 0;
  }
  std::shared_ptr<const Stack> stack = reader_.read(here);
  const std::uint64_t id = with_request(stack->id, request);
  Tally& tally = tallies_.try_emplace(id, Tally{std::move(stack), request.client, request.region})
                     .first->second;
  by_fingerprint_.reserve();
  by_fingerprint_.insert(key, &tally);
  return tally;
}

// A host without memory loses the sample, and not the block.
[[gnu::noinline]] Sample Profile::add_sample(const Request& request, std::size_t weight) noexcept
    try {
  Tally& tally = tally_here(request);
  const bool is_exact = weight == request.bytes;
  Tally::Sum& sum = is_exact ? tally.exact : tally.estimated;
  ++tally.samples;
  sum.bytes += weight;
  sum.blocks += is_exact ? 1 : double(weight) / double(request.bytes);
  return {&tally, weight};
} catch (const std::bad_alloc&) {
  return {};
}

void Profile::remove_sample(const Sample& sample, std::size_t bytes) noexcept {
  const bool is_exact = sample.weight == bytes;
  Tally::Sum& sum = is_exact ? sample.tally->exact : sample.tally->estimated;
  --sample.tally->samples;
  sum.bytes -= sample.weight;
  sum.blocks -= is_exact ? 1 : double(sample.weight) / double(bytes);
}

Sample Profile::add_at(const void* ptr, const Request& request) noexcept {
  const Sample sample = add(request);
  try {
    if (sample.tally) kept_.try_emplace(ptr, sample, request.bytes);
    return sample;
  } catch (const std::bad_alloc&) {
    remove(sample, request.bytes);
    return {};
  }
}

void Profile::remove_at(const void* ptr) noexcept {
  if (const auto node = kept_.extract(ptr)) remove(node.mapped().first, node.mapped().second);
}

Event Profile::failure(const Request& request) noexcept {
  Event event{Event::Kind::out_of_memory, nullptr, request};
  try {
    if (sampler.interval() != unlimited) event.stack = tally_here(request).stack;
  } catch (const std::bad_alloc&) {
  }
  return event;
}

}  // namespace rmm_ext
