"""The pool with no GPU and no driver: it only counts."""

from cython.operator cimport dereference as deref
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.memory cimport unique_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from rmm_ext._native._core cimport raise_in_python


cdef extern from "pool/dry_run.hpp" namespace "rmm_ext" nogil:
    cdef struct PoolCounters:
        size_t live_bytes, held_bytes, peak_held_bytes
        uint64_t driver_calls, page_moves, stream_waits, host_waits

    cdef cppclass CppDryRun "rmm_ext::DryRun":
        CppDryRun(size_t, bool, string) except +raise_in_python
        void allocate(int64_t, size_t, uintptr_t) except +raise_in_python
        void deallocate(int64_t) noexcept
        size_t trim "pool().trim"(size_t) except +raise_in_python
        PoolCounters counters "pool().counters"() noexcept
        size_t second_mappings "pool().parts().pages.second_mappings"() noexcept

    vector[string] rule_names "rmm_ext::DryRun::rules"() except +raise_in_python

RULES = tuple(name.decode() for name in rule_names())


cdef class DryRun:
    """A pool on a card of `capacity` bytes, whose work all finishes at once."""

    cdef unique_ptr[CppDryRun] c_obj

    def __cinit__(self, size_t capacity, *, bint cross_stream_reuse=True, str rule_off=""):
        self.c_obj.reset(new CppDryRun(capacity, cross_stream_reuse, rule_off.encode()))

    def allocate(self, int64_t block, size_t size, uintptr_t stream=0):
        deref(self.c_obj).allocate(block, size, stream)

    def deallocate(self, int64_t block):
        deref(self.c_obj).deallocate(block)

    def trim(self):
        deref(self.c_obj).trim(0)

    def second_mappings(self):
        return deref(self.c_obj).second_mappings()

    def stats(self):
        return deref(self.c_obj).counters()
