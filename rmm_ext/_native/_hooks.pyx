"""The two C functions through which every PyTorch allocation passes."""

from cython.operator cimport dereference as deref
from libcpp.memory cimport make_unique, unique_ptr

from rmm_ext._native._core cimport CUstream


cdef extern from "rmm/cuda_device.hpp" namespace "rmm" nogil:
    cdef cppclass cuda_device_id:
        cuda_device_id(int)


# Without `except +`, so that C++ exceptions pass through the hooks to PyTorch. With it, Cython
# would print the error and return null.
cdef extern from "resources/torch_resource.hpp" namespace "rmm_ext" nogil:
    cdef cppclass TorchResource:
        void* allocate(size_t, CUstream)

    TorchResource& per_device_resource "rmm_ext::TorchResource::of"(cuda_device_id)
    void return_to_owner "rmm_ext::Ledger::deallocate"(void*, int)


cdef public void* allocate(size_t size, int device, CUstream stream) noexcept nogil:
    # On the heap, since Cython can put only default-constructed objects on the stack.
    cdef unique_ptr[cuda_device_id] device_id = make_unique[cuda_device_id](device)
    return per_device_resource(deref(device_id)).allocate(size, stream)


cdef public void deallocate(void* ptr, size_t size, int device, CUstream stream) noexcept nogil:
    # The ledger knows the size, the stream and the resource, which may since have been replaced.
    return_to_owner(ptr, device)


# The ledger needs this module's care for resources written in Python, and for exit.
import rmm_ext._native._resource  # no-cython-lint
