"""Maps another process's pages with no help from the adaptor. Importing this imports no RMM."""

cimport cython
from libc.stdint cimport uintptr_t
from libcpp cimport bool
from libcpp.string cimport string

from rmm_ext._native._core cimport raise_in_python


cdef extern from "bindings/received.hpp" namespace "rmm_ext" nogil:
    void* open_received(const string&, int) except +raise_in_python
    bool close_received(void*, int) noexcept


@cython.no_gc_clear
cdef class Mapping:
    """The pages behind a handle. Its end waits for the device, and then calls `release`.

    That happens in a free, so `release` must have no bytecode for a signal's handler to run at.
    """

    cdef readonly uintptr_t address
    cdef int _device
    cdef object _release

    def __cinit__(self, string handle, int device, release):
        self._device, self._release = device, release
        with nogil:
            self.address = <uintptr_t>open_received(handle, device)

    def __dealloc__(self):
        cdef bool is_unused = True
        if self.address:
            with nogil:
                is_unused = close_received(<void*>self.address, self._device)
        if is_unused and self._release is not None:
            self._release()
