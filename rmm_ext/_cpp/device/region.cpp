#include "device/region.hpp"

#include <map>
#include <mutex>
#include <stdexcept>

namespace rmm_ext {
namespace {

constexpr std::size_t most_regions = 1024;  // each keeps a pool, and addresses for it
constexpr std::size_t most_regions_listed = 10;

std::mutex naming_regions;
auto& regions_by_name = *new std::map<std::string, Region>;  // blocks are freed until the very end

}  // namespace

const Region& Region::named(const std::string& name, bool legacy_ipc) {
  std::lock_guard guard(naming_regions);
  if (!regions_by_name.contains(name) && regions_by_name.size() == most_regions)
    throw std::invalid_argument("rmm_ext: a process can name " + std::to_string(most_regions) +
                                " regions, and \"" + name +
                                "\" would be one more. Enter the same names again.");
  const unsigned number = regions_by_name.size() + 1;
  const Region& region = regions_by_name.try_emplace(name, name, legacy_ipc, number).first->second;
  if (region.legacy_ipc != legacy_ipc)
    throw std::invalid_argument("rmm_ext: region \"" + name + "\" was first entered with " +
                                (legacy_ipc ? "legacy_ipc=False" : "legacy_ipc=True") +
                                ". Pass the same, or use another name.");
  return region;
}

const Region& Region::existing(const std::string& name) {
  std::lock_guard guard(naming_regions);
  if (const auto found = regions_by_name.find(name); found != regions_by_name.end())
    return found->second;
  std::string known;
  for (const auto& [other, region] : regions_by_name)
    if (region.number <= most_regions_listed)
      known += (known.empty() ? "\"" : ", \"") + other + '"';
  if (regions_by_name.size() > most_regions_listed) known += " and others";
  throw std::invalid_argument("rmm_ext: there is no region \"" + name + "\". " +
                              (known.empty() ? "Allocate inside `with rmm_ext.region(name)` first"
                                             : "Name one of " + known) +
                              ", or leave the name out for the whole pool.");
}

}  // namespace rmm_ext
