// Keeps the Python side of a resource alive for the ledger, which runs without the GIL.
#pragma once

#include <Python.h>

#include "resources/foreign_resource.hpp"

namespace rmm_ext::python_references {

// Neither lets a signal's handler run, whose exception would be lost here.
inline PyObject* resource_of;  // RMM's get_per_device_resource, which has no bytecode
inline PyObject* clear_list;

// Not `with gil` in Cython: a thread that asks for the GIL during exit is killed on the spot.
inline void* retain(int device, const std::function<void()>& with_gil) {
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* resource = PyObject_CallFunction(resource_of, "i", device);
  with_gil();
  if (!resource) PyErr_WriteUnraisable(nullptr);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return resource;
}

struct Released {
  std::mutex lock;
  std::vector<std::pair<PyObject*, int>> objects;
  bool scheduled = false;
};
inline Released& released = *new Released;

// The last reference may run the `__del__` of what a callback holds.
inline void drop(PyObject* object) {
  PyObject* holder = Py_BuildValue("[N]", object);
  PyObject* result = holder ? PyObject_CallFunctionObjArgs(clear_list, holder, nullptr) : nullptr;
  if (!result) PyErr_WriteUnraisable(nullptr);
  Py_XDECREF(result);
  Py_XDECREF(holder);
}

inline int drop_released(void*) {
  if (in_forked_child()) return 0;
  std::unique_lock guard(released.lock);
  released.scheduled = false;
  const auto objects = std::exchange(released.objects, {});
  guard.unlock();
  for (const auto& [object, device] : objects) {
    try {
      ScopedContext context(device);  // or freeing its memory could open one on GPU 0
      drop(object);
    } catch (const std::exception& error) {
      warn(error, "A replaced resource is not destroyed.");
    }
  }
  return 0;
}

// The main thread drops the reference, at its next bytecode.
inline void release(void* object, int device) noexcept try {
  std::lock_guard guard(released.lock);
  released.objects.emplace_back(static_cast<PyObject*>(object), device);
  if (!released.scheduled) released.scheduled = Py_AddPendingCall(drop_released, nullptr) == 0;
} catch (const std::bad_alloc& error) {
  warn(error, "A replaced resource is not destroyed.");
}

inline void install(PyObject* get_per_device_resource, PyObject* clear_uninterrupted) {
  resource_of = Py_NewRef(get_per_device_resource);
  clear_list = Py_NewRef(clear_uninterrupted);
  python_hooks = {retain, release};
  Py_AtExit([] { phase = Phase::process_ending; });
}

inline void stop() { phase = Phase::python_exiting; }

}  // namespace rmm_ext::python_references
