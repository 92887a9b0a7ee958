// Tells the core which autograd node a thread is running, without the GIL.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <typeinfo>

#include "../core.hpp"

namespace rmm_ext::adaptor {

// Node's own header would double the time to compile, and we need only an object's type. Its name()
// is no use: for a Python function's node, that takes the GIL. Releases differ in how they point at
// a node, which this member shows.
struct AnyNode {
  virtual ~AnyNode() = default;
};
std::shared_ptr<AnyNode> node_pointer_like(
    void (torch::autograd::AnomalyMetadata::*)(const std::shared_ptr<torch::autograd::Node>&));
c10::intrusive_ptr<c10::intrusive_ptr_target> node_pointer_like(...);
using NodePointer = decltype(node_pointer_like(&torch::autograd::AnomalyMetadata::assign_parent));

inline NodePointer (*get_current_node)();

inline const char* running_node() noexcept {
  const NodePointer node = get_current_node();
  return node ? typeid(*node).name() : nullptr;
}

inline void name_autograd_nodes() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library ? dlsym(library, "_ZN5torch8autograd16get_current_nodeEv") : nullptr;
  get_current_node = reinterpret_cast<decltype(get_current_node)>(function);
  if (function) rmm_ext_name_autograd_nodes(running_node);
}

}  // namespace rmm_ext::adaptor
