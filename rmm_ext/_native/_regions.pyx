"""Regions, pause and resume. An empty name stands for the whole pool."""

cimport cython
from cython.operator cimport dereference as deref
from libc.stdint cimport uintptr_t
from libcpp cimport bool
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

from rmm_ext._native._core cimport raise_in_python

import sys
import warnings

# The first loads RMM, which the core needs. The second has the core read Python's frames.
import rmm_ext._native._resource  # no-cython-lint
import rmm_ext._native._stacks  # no-cython-lint
from rmm_ext._base.sizes import format_bytes
from rmm_ext._native._holders import holders_of, statement_at


cdef extern from "pools/regions/region_scope.hpp" namespace "rmm_ext" nogil:
    cdef cppclass Region:
        string name

        @staticmethod
        const Region& named(const string&, bool) except +raise_in_python

    cdef struct Holder "rmm_ext::RegionScope::Holder":
        const void* frame_object
        int offset
        string_view statement

    cdef cppclass RegionScope:
        @staticmethod
        shared_ptr[RegionScope] enter(const Region*, const vector[Holder]&) except +raise_in_python

        @staticmethod
        const Region* current() noexcept

        @staticmethod
        const Region* carry(const Region*) except +raise_in_python

        @staticmethod
        void set_default(const Region&) except +raise_in_python

        void leave() noexcept
        bool applies_here() noexcept


cdef extern from "bindings/regions.hpp" namespace "rmm_ext" nogil:
    const Region* region_or_all(const string&) except +raise_in_python
    size_t bytes_left_by_pause(int, const Region*) except +raise_in_python
    size_t pause_region "rmm_ext::pause"(int, const Region*, bool, bool) except +raise_in_python
    void check_region "rmm_ext::check_pause"(int, const Region*, bool) except +raise_in_python

    cdef enum class CopyFate:
        reused, retained, freed

    bool resume_region "rmm_ext::resume"(int, const Region*, CopyFate) except +raise_in_python
    map[int, size_t] held_by_region(const Region&, bool) except +raise_in_python
    void grow_region(int, const Region&, size_t) except +raise_in_python
    void set_region_margin(const Region&, size_t) noexcept

    cdef cppclass SavedBytes:
        bool is_ours, is_paused
        shared_ptr[char] on_host

    SavedBytes find_saved(int, uintptr_t, size_t) except +raise_in_python


cdef extern from "bindings/pause_watch.hpp" namespace "rmm_ext" nogil:
    void note_pauses(int) except +raise_in_python


@cython.no_gc_clear  # the core reads the holders until the scope is left
cdef class _Scope:
    cdef shared_ptr[RegionScope] c_obj
    cdef list holders
    cdef size_t entered_by  # the id of the frame, if its own `with` statement entered

    cdef void leave(self) noexcept:
        if self.c_obj:
            deref(self.c_obj).leave()

    def __dealloc__(self):
        self.leave()


# A bare call of `__enter__` lasts until `__exit__`, even if nobody keeps the object.
cdef set _entered_by_hand = set()


cdef object _calling_frame():
    try:
        return sys._getframe()
    except ValueError:  # a thread that runs only compiled code
        return None


cdef class Entrance:
    """Enters and leaves a region.

    Python runs a signal's handler only between bytecodes. There are none here, so no handler can
    raise between a step and its record.
    """

    cdef string name
    cdef bool legacy_ipc
    cdef list scopes

    def __cinit__(self, str name, bool legacy_ipc):
        self.name = name.encode()
        self.legacy_ipc = legacy_ipc
        self.scopes = []

    def __enter__(self):
        cdef const Region* region = &Region.named(self.name, self.legacy_ipc)
        cdef _Scope scope = _Scope()
        cdef vector[Holder] holders
        cdef Holder holder
        cdef bytes statement = b""
        caller = _calling_frame()
        scope.holders = holders_of(caller)
        for frame, statement in scope.holders:
            holder.frame_object = <const void*>frame
            holder.offset = frame.f_lasti // 2
            holder.statement = string_view(<const char*>statement, len(statement))
            holders.push_back(holder)
        if caller is not None and statement_at(caller):
            scope.entered_by = id(caller)
        scope.c_obj = RegionScope.enter(region, holders)
        self.scopes.append(scope)
        # An ExitStack that an interrupt kept from closing leaves the region when it is dropped.
        if not statement and (caller is None or caller.f_globals.get("__name__") != "contextlib"):
            _entered_by_hand.add(scope)

    def __exit__(self, *exception):
        cdef _Scope scope = self._scope_to_leave(id(_calling_frame()))
        scope.leave()
        self.scopes.remove(scope)
        _entered_by_hand.discard(scope)

    cdef _Scope _scope_to_leave(self, size_t caller):
        """Several threads and generators may be inside one object at once."""
        cdef _Scope scope
        for scope in reversed(self.scopes):
            if scope.entered_by == caller:
                return scope
        for scope in reversed(self.scopes):
            if deref(scope.c_obj).applies_here():
                return scope
        if not self.scopes:
            raise RuntimeError(
                f'This rmm_ext.region("{self.name.decode()}") was not entered. Call __exit__ once '
                "for each __enter__, on the same object."
            )
        return self.scopes[-1]


cdef set _not_carried = set()


def keep_to_its_thread(str name):
    """A backward pass that starts in this region allocates outside it."""
    _not_carried.add(name.encode())


def call_carrying_region(function, /, *arguments, **keywords):
    """Calls it with this thread's region in force on the threads that torch has work for it."""
    cdef const Region* region = RegionScope.current()
    if region != NULL and <bytes>region.name in _not_carried:
        region = NULL
    cdef const Region* before = RegionScope.carry(region)
    try:
        return function(*arguments, **keywords)
    finally:
        RegionScope.carry(before)


def check_pause(int device, str name, bool graphs_are_registered):
    cdef const Region* region = region_or_all(name.encode())
    with nogil:
        check_region(device, region, graphs_are_registered)


def pause(int device, str name, bool keep, bool graphs_are_registered):
    cdef const Region* region = region_or_all(name.encode())
    with nogil:
        released = pause_region(device, region, keep, graphs_are_registered)
        note_pauses(device)
        left = bytes_left_by_pause(device, region)
    if left:
        warnings.warn(
            f"{format_bytes(left)} of live memory on GPU {device} was not paused, because it comes "
            "from cudaMalloc, as expandable_segments:False or a library had asked. Allocate what "
            "is to be paused inside `with rmm_ext.region(name)`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return released


def resume(int device, str name, str copy="reused"):
    cdef const Region* region = region_or_all(name.encode())
    cdef CopyFate fate = {
        "reused": CopyFate.reused, "retained": CopyFate.retained, "freed": CopyFate.freed
    }[copy]
    with nogil:
        was_paused = resume_region(device, region, fate)
        note_pauses(device)
    return was_paused


def set_default(str name):
    """What is allocated outside all regions belongs to this one from now on."""
    RegionScope.set_default(Region.named(name.encode(), False))


def set_margin(str name, size_t nbytes):
    """Has the region leave that much of each GPU free when it grows."""
    set_region_margin(Region.named(name.encode(), False), nbytes)


def held_bytes(str name, *, bool running):
    """By GPU, for those on which the region has been used, and is running or not."""
    cdef const Region* region = &Region.named(name.encode(), False)
    with nogil:
        held = held_by_region(deref(region), running)
    return held


def grow(int device, str name, size_t nbytes):
    cdef const Region* region = &Region.named(name.encode(), False)
    with nogil:
        grow_region(device, deref(region), nbytes)


cdef class Saved:
    """The host's copy of a part of one block, which NumPy can view if `exists`."""

    cdef SavedBytes c_obj
    cdef size_t nbytes

    def __cinit__(self, int device, uintptr_t address, size_t nbytes):
        self.nbytes = nbytes
        with nogil:
            self.c_obj = find_saved(device, address, nbytes)

    def __dealloc__(self):
        with nogil:  # freeing pinned memory waits for the GPU
            self.c_obj.on_host.reset()

    @property
    def is_ours(self):
        return self.c_obj.is_ours

    @property
    def is_paused(self):
        return self.c_obj.is_paused

    @property
    def exists(self):
        return self.c_obj.on_host.get() != NULL

    @property
    def __array_interface__(self):
        data = <uintptr_t>self.c_obj.on_host.get(), False
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": data}
