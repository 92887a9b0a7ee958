// Tells the core of each of torch's streams as Python makes it. A stream may read a tensor without
// ever allocating one, and the pool's fences must cover it all the same. torch has no hook for
// this, and torch.Stream cannot be changed from Python, so the types' constructors are wrapped
// here.
#pragma once

#include <pybind11/pybind11.h>

#include "core.hpp"

namespace rmm_ext::adaptor {

inline void declare_stream(pybind11::handle stream) {
  const auto field = [&](const char* name) { return stream.attr(name).cast<int64_t>(); };
  if (field("device_type") != int64_t(c10::kCUDA)) return;
  handle_of(c10::cuda::CUDAStream::unpack3(
      field("stream_id"), static_cast<DeviceIndex>(field("device_index")), c10::kCUDA));
}

template <int kInstance>
void wrap_constructor(const char* type_name) {
  static newfunc original;
  const pybind11::object type =
      pybind11::getattr(pybind11::module_::import("torch._C"), type_name, pybind11::none());
  if (original || !PyType_Check(type.ptr())) return;
  const newfunc wrapped = [](PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
    PyObject* stream = original(type, arguments, keywords);
    const bool is_new = !keywords || !PyDict_GetItemString(keywords, "stream_id");
    try {
      if (stream && is_new) declare_stream(stream);
    } catch (const std::exception&) {  // it is declared when it first allocates
    }
    return stream;
  };
  original = std::exchange(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_new, wrapped);
}

inline void declare_new_streams() {
  wrap_constructor<0>("Stream");
  wrap_constructor<1>("_CudaStreamBase");
}

}  // namespace rmm_ext::adaptor
