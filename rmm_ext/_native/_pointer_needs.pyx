"""Connects the table of what other libraries need to the core."""

from libcpp.string cimport string

from rmm_ext._native._core cimport raise_in_python

import functools

from rmm_ext._base import pointer_needs
from rmm_ext._native._signals import Uninterrupted


cdef extern from "pools/pools.hpp" nogil:
    size_t add_needs "rmm_ext::Pools::add_needs_of_library"(unsigned) except +raise_in_python


cdef extern from "resources/library_watch.hpp" nogil:
    void watch_for "rmm_ext::library_watch::start"(
        const string&, string (*)() noexcept nogil
    ) except +raise_in_python


def _add_needs(unsigned needs):
    with nogil:
        spanning = add_needs(needs)
    return spanning


cdef object _watch = pointer_needs.Watch(_add_needs)


cdef string _ucx_has_started() noexcept with gil:
    try:
        Uninterrupted(_watch.apply_started_ucx)()
    except Exception as error:
        return str(error).encode(errors="replace")
    return b""


@functools.cache
def start_watching():
    """For when the first pool is made."""
    _watch.start()
    watch_for(pointer_needs.UCX_CUDA_MODULE.encode(), _ucx_has_started)
