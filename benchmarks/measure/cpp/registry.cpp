// What every allocation pays to find its device's resource: RMM's lock and its map.
#include <rmm/mr/per_device_resource.hpp>

extern "C" void bench_look_up_resource(int device) {
  rmm::mr::get_per_device_resource_ref(rmm::cuda_device_id{device});
}
