# Declarations of the C++ core.

from libc.stdint cimport uint64_t
from libcpp cimport bool
from libcpp.string cimport string


cdef extern from "<cuda.h>" nogil:
    ctypedef struct CUstream_st
    ctypedef CUstream_st* CUstream


cdef extern from "bindings/errors.hpp" namespace "rmm_ext" nogil:
    void raise_in_python()


cdef extern from "driver/context.hpp" namespace "rmm_ext" nogil:
    int driver_version() except +raise_in_python
    int device_count() except +raise_in_python
    int current_device() except +raise_in_python
    bool has_context(int) except +raise_in_python
    bool supports_virtual_memory(int) except +raise_in_python
    string device_name(int) except +raise_in_python
    string device_uuid(int) except +raise_in_python
    size_t total_memory(int) except +raise_in_python
    size_t free_memory(int) except +raise_in_python
    size_t obtainable_memory(int) except +raise_in_python
    void push_context(int) except +raise_in_python
    void pop_context() except +raise_in_python


cdef extern from "pools/pools.hpp" namespace "rmm_ext" nogil:
    cdef struct PoolOptions:
        size_t initial_bytes
        size_t maximum_bytes
        bool cross_stream_reuse
        bool move_pages
        size_t overflow_bytes

    cdef struct FamilyStats:
        size_t live_bytes
        size_t peak_live_bytes
        size_t held_bytes
        size_t peak_held_bytes
        size_t other_live_bytes
        uint64_t driver_calls
        uint64_t page_moves
        uint64_t stream_waits
        uint64_t host_waits
        uint64_t failed_requests
        size_t paused_bytes
        size_t host_copy_bytes
        size_t overflow_bytes
