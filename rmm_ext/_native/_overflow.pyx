"""What overflow needs of Python: the failure callbacks that come before it, and its warning.

The core calls these with no lock held.
"""

from libcpp cimport bool

from rmm.pylibrmm.memory_resource cimport FailureCallbackResourceAdaptor

from rmm import mr
from rmm.pylibrmm.memory_resource import get_per_device_resource

from rmm_ext._base import overflow_warning
from rmm_ext._native._signals import Uninterrupted


cdef extern from "bindings/overflow.hpp" namespace "rmm_ext" nogil:
    cdef enum class Spill:
        nothing
        freed
        failed

    cdef struct OverflowHooks:
        Spill (*spill)(int, size_t) noexcept nogil
        void (*announce)(int, size_t, size_t, size_t) noexcept nogil

    OverflowHooks overflow_hooks
    bool may_have_callbacks(int) noexcept


# These hold a lock while they call our pool, and a callback that frees would wait for it.
_LOCKING = (
    mr.ArenaMemoryResource,
    mr.BinningMemoryResource,
    mr.FixedSizeMemoryResource,
    mr.PoolMemoryResource,
)


cdef list _callbacks(int device):
    """Those around the device's resource, in the order in which a failure would reach them."""
    found = []
    layer = get_per_device_resource(device)
    while layer is not None:
        if isinstance(layer, _LOCKING):
            return []
        if isinstance(layer, FailureCallbackResourceAdaptor):
            found.insert(0, (<FailureCallbackResourceAdaptor>layer)._callback)
        layer = getattr(layer, "upstream_mr", None)
    return found


# An adaptor never tells the resource under it that its callback has given up, so the pool asks.
cdef Spill _spill(int device, size_t nbytes) noexcept nogil:
    if not may_have_callbacks(device):
        return Spill.nothing
    with gil:
        try:
            for callback in _callbacks(device):
                if Uninterrupted(callback)(nbytes):
                    return Spill.freed
        except MemoryError:
            pass
        except BaseException:  # the adaptor calls it next, and passes the error on
            return Spill.failed
    return Spill.nothing


cdef void _announce(int device, size_t requested, size_t on_host, size_t most) noexcept with gil:
    Uninterrupted(overflow_warning.warn)(device, requested, on_host, most)


def guard_callback(FailureCallbackResourceAdaptor adaptor not None):
    """Makes a new adaptor's callback `Uninterrupted`, before anything refers to its C++ part."""
    if isinstance(adaptor._callback, Uninterrupted):
        return
    cdef FailureCallbackResourceAdaptor guarded = FailureCallbackResourceAdaptor(
        adaptor.upstream_mr, Uninterrupted(adaptor._callback)
    )
    adaptor.c_obj.swap(guarded.c_obj)
    adaptor.c_ref.swap(guarded.c_ref)
    adaptor._callback = guarded._callback


overflow_hooks.spill = _spill
overflow_hooks.announce = _announce
