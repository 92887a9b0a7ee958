"""Our resources as RMM's Python classes."""

from cpython.ref cimport PyObject
from cython.operator cimport dereference as deref
from libc.stdint cimport SIZE_MAX, uintptr_t
from libcpp cimport bool
from libcpp.memory cimport unique_ptr
from libcpp.optional cimport optional
from libcpp.string cimport string

from rmm.librmm.memory_resource cimport device_async_resource_ref
from rmm.pylibrmm.memory_resource cimport DeviceMemoryResource
from rmm.pylibrmm.memory_resource cimport PoolMemoryResource as RmmPool
from rmm.pylibrmm.stream cimport Stream

from rmm_ext._native._core cimport CUstream, FamilyStats, PoolOptions, raise_in_python

import atexit
import threading

from rmm import mr
from rmm.pylibrmm.memory_resource import get_per_device_resource, set_per_device_resource
from rmm.pylibrmm.stream import DEFAULT_STREAM

from rmm_ext._base.environment import keep_nccl_registration_off
from rmm_ext._base.options import check_flag
from rmm_ext._base.sizes import PoolSizes, parse_overflow
from rmm_ext._base.stats_record import Stats
from rmm_ext._native import _cuda, _overflow, _pointer_needs, _stacks, _top  # no-cython-lint
from rmm_ext._native._signals import Uninterrupted


cdef extern from "bindings/resources.hpp" namespace "rmm_ext" nogil:
    cdef cppclass PoolResource:
        PoolResource(int, const PoolOptions&) except +raise_in_python
        FamilyStats glance() except +raise_in_python
        FamilyStats stats() except +raise_in_python
        FamilyStats reset_peaks() except +raise_in_python
        size_t trim() except +raise_in_python
        void configure(const PoolOptions&) except +raise_in_python
        void deallocate_checked(void*, CUstream) except +raise_in_python

    size_t trim_pools(int) except +raise_in_python
    void trim_if_kept(PoolResource&) noexcept
    bool is_in_registry "rmm_ext::has_resource"(int) except +raise_in_python

    cdef cppclass CppDeferredResource "rmm_ext::DeferredResource":
        pass

    cdef cppclass BuildResult:
        string error
        bool out_of_memory
        void succeed(device_async_resource_ref) noexcept

    CppDeferredResource* new_deferred_resource(
        int, PyObject*, void (*)(PyObject*, BuildResult&) noexcept nogil
    ) except +raise_in_python

    cdef cppclass WatchedResource:
        pass

    WatchedResource* new_watched_resource(int, device_async_resource_ref) except +raise_in_python

    cdef cppclass CppSplitResource "rmm_ext::SplitResource":
        pass

    CppSplitResource* new_split_resource(
        int, device_async_resource_ref, device_async_resource_ref
    ) except +raise_in_python

    void point_at(optional[device_async_resource_ref]&, CppSplitResource&) noexcept
    void point_at(optional[device_async_resource_ref]&, PoolResource&) noexcept
    void point_at(optional[device_async_resource_ref]&, WatchedResource&) noexcept
    void point_at(optional[device_async_resource_ref]&, CppDeferredResource&) noexcept


cdef extern from "bindings/api.h" nogil:
    cdef struct rmm_ext_usage:
        size_t torch_bytes

    void rmm_ext_get_usage(int, rmm_ext_usage*) except +raise_in_python
    void rmm_ext_apply_settings(int, double, bool, bool) except +raise_in_python


cdef extern from "bindings/python_references.hpp" nogil:
    void start_keeping "rmm_ext::python_references::install"(object, object) noexcept
    void stop_keeping "rmm_ext::python_references::stop"() noexcept


cdef PoolOptions _pool_options(dict keywords, int device) except *:
    cdef PoolOptions options
    sizes = PoolSizes.parse(keywords["initial_pool_size"], keywords["maximum_pool_size"])
    options.cross_stream_reuse, options.move_pages = [
        check_flag(name, keywords[name], default=True)
        for name in ("cross_stream_reuse", "move_pages")
    ]
    initial, maximum = sizes.on(device, _cuda.total_memory(device))
    options.initial_bytes = initial or 0
    options.maximum_bytes = SIZE_MAX if maximum is None else <size_t>maximum
    overflow = parse_overflow(keywords["overflow"])
    options.overflow_bytes = overflow.on(_cuda.total_memory(device)) if overflow else 0
    return options


cdef class VirtualPoolMemoryResource(DeviceMemoryResource):
    """A pool on the active device that maps and moves physical pages as it needs them.

    Sizes are bytes, strings such as "2GB", or shares of the device such as "80%" or 0.8.
    The pool starts empty unless it is given an initial size. `cross_stream_reuse=False` keeps
    freed memory with its stream, and `move_pages=False` keeps pages at their addresses; either
    way, idle pages go back to the driver before a request fails. Then up to `overflow` of the
    host's memory backs what the device cannot hold.
    """

    cdef unique_ptr[PoolResource] c_obj
    cdef readonly int _device
    cdef readonly dict _keywords
    cdef size_t _maximum_bytes

    def __cinit__(
        self,
        initial_pool_size=None,
        maximum_pool_size=None,
        *,
        cross_stream_reuse=True,
        move_pages=True,
        overflow=None,
    ):
        self._device = _cuda.current_device() or 0
        self._keywords = {
            "initial_pool_size": initial_pool_size,
            "maximum_pool_size": maximum_pool_size,
            "cross_stream_reuse": cross_stream_reuse,
            "move_pages": move_pages,
            "overflow": overflow,
        }
        cdef PoolOptions options = _pool_options(self._keywords, self._device)
        self._maximum_bytes = options.maximum_bytes
        _pointer_needs.start_watching()
        with nogil:
            self.c_obj.reset(new PoolResource(self._device, options))
        point_at(self.c_ref, deref(self.c_obj))
        keep_nccl_registration_off()
        _top.serve()

    def __dealloc__(self):
        with nogil:  # tearing the pool down waits for the device
            if self.c_obj.get() != NULL:
                trim_if_kept(deref(self.c_obj))
            self.c_obj.reset()

    def _configure(self, changes):
        """Changes those of the constructor's keywords that `changes` has."""
        keywords = {name: changes.get(name, value) for name, value in self._keywords.items()}
        cdef PoolOptions options = _pool_options(keywords, self._device)
        with nogil:
            deref(self.c_obj).configure(options)
        self._keywords, self._maximum_bytes = keywords, options.maximum_bytes

    def allocate(self, size_t nbytes, Stream stream=DEFAULT_STREAM):
        """Returns the address of a new block; raises MemoryError if there is no room."""
        stream = DEFAULT_STREAM if stream is None else stream
        return DeviceMemoryResource.allocate(self, nbytes, stream)

    def deallocate(self, uintptr_t ptr, size_t nbytes, Stream stream=DEFAULT_STREAM):
        """Frees a block; raises ValueError if it is not a live block of this pool."""
        stream = DEFAULT_STREAM if stream is None else stream
        cdef CUstream handle = <CUstream><uintptr_t>stream.__cuda_stream__()[1]
        with nogil:
            deref(self.c_obj).deallocate_checked(<void*>ptr, handle)

    def pool_size(self):
        """The bytes held from the driver, as for RMM's own pool."""
        return self.stats().held_bytes

    def stats(self):
        """This pool's `rmm_ext.Stats`."""
        with nogil:
            account = deref(self.c_obj).stats()
        return self._describe(account)

    def _glance(self):
        """With no driver call: frees that wait for a recorded stream still count as live."""
        with nogil:
            account = deref(self.c_obj).glance()
        return self._describe(account)

    def _reset_peak(self):
        """Returns the stats as they were."""
        with nogil:
            account = deref(self.c_obj).reset_peaks()
        return self._describe(account)

    cdef _describe(self, FamilyStats account):
        cdef dict counters = account
        counters["torch_live_bytes"] = account.live_bytes - counters.pop("other_live_bytes")
        return Stats(
            device=self._device,
            resource=type(self).__name__,
            maximum_bytes=None if self._maximum_bytes == SIZE_MAX else self._maximum_bytes,
            **counters,
        )

    def trim(self):
        """Gives every idle page back to the driver, and returns the bytes."""
        with nogil:
            released = deref(self.c_obj).trim()
        return released


cdef class PoolMemoryResource(RmmPool):
    """RMM's classic pool on the active device, with other libraries' blocks in `explain()`."""

    cdef unique_ptr[WatchedResource] c_watched

    def __cinit__(self, *arguments):
        cdef int device = _cuda.current_device() or 0
        self.c_watched.reset(new_watched_resource(device, self.get_mr()))
        point_at(self.c_ref, deref(self.c_watched))

    def __dealloc__(self):
        with nogil:
            self.c_watched.reset()


cdef class SplitResource(DeviceMemoryResource):
    """Sends PyTorch's requests to `upstream_mr`, and those of all other libraries to `others`."""

    cdef unique_ptr[CppSplitResource] c_obj
    cdef readonly DeviceMemoryResource upstream_mr, others

    def __cinit__(
        self,
        int device,
        DeviceMemoryResource upstream_mr not None,
        DeviceMemoryResource others not None,
    ):
        self.upstream_mr, self.others = upstream_mr, others
        self.c_obj.reset(new_split_resource(device, upstream_mr.get_mr(), others.get_mr()))
        point_at(self.c_ref, deref(self.c_obj))

    def __dealloc__(self):
        with nogil:
            self.c_obj.reset()


cdef class DeferredResource(DeviceMemoryResource):
    """Stands in for the resource that `build()` returns, until the first allocation calls it."""

    cdef unique_ptr[CppDeferredResource] c_obj
    cdef readonly DeviceMemoryResource upstream_mr
    cdef object _build
    cdef object _building

    def __cinit__(self, build, int device):
        self._build = build
        self._building = threading.RLock()
        self.c_obj.reset(new_deferred_resource(device, <PyObject*>self, _build_upstream))
        point_at(self.c_ref, deref(self.c_obj))

    def build(self):
        with self._building:
            if self.upstream_mr is None:
                self.upstream_mr = self._build()


cdef void _build_upstream(PyObject* owner, BuildResult& result) noexcept with gil:
    cdef DeferredResource deferred = <DeferredResource>owner
    try:
        Uninterrupted(deferred.build)()
        if deferred.upstream_mr is None:
            raise RuntimeError("rmm_ext: the program began to exit while its pool was being built.")
        result.succeed(deferred.upstream_mr.get_mr())
    except BaseException as error:
        result.out_of_memory = isinstance(error, MemoryError)
        result.error = (str(error) or repr(error)).encode(errors="replace")


# RMM's own functions, which rmm_ext's watch on `rmm.mr` does not see.
resource_of, set_resource = get_per_device_resource, set_per_device_resource

_PASS_THROUGH = (
    DeferredResource,
    SplitResource,
    mr.FailureCallbackResourceAdaptor,
    mr.LimitingResourceAdaptor,
    mr.LoggingResourceAdaptor,
    mr.PrefetchResourceAdaptor,
    mr.StatisticsResourceAdaptor,
    mr.TrackingResourceAdaptor,
)


def upstreams(resource):
    """The resource, the one that it takes its memory from, and so on."""
    found = [resource]
    while (upstream := getattr(found[-1], "upstream_mr", None)) is not None:
        found.append(upstream)
    return found


def layers(int device):
    """The device's adaptors, outermost first, and then the resource that provides the memory."""
    found = []
    for resource in upstreams(resource_of(device)):
        found.append(resource)
        if not isinstance(resource, _PASS_THROUGH):
            break
    return found


def draws_on_ours(resource):
    """Whether its memory comes from one of our pools, or from one that is yet to be built."""
    *above, last = upstreams(resource)
    return isinstance(last, (VirtualPoolMemoryResource, DeferredResource)) or any(
        [isinstance(each, PoolMemoryResource) for each in above]
    )


def require_pausable(int device):
    resource = layers(device)[-1]
    if not isinstance(resource, (VirtualPoolMemoryResource, DeferredResource)):
        raise RuntimeError(
            f"Only rmm_ext's pool can be paused and resumed, and the resource of GPU {device} is a "
            f"{type(resource).__name__}. Call rmm_ext.setup() with the default pool, before "
            "allocating."
        )


def trim_device(int device):
    with nogil:
        released = trim_pools(device)
    return released


def torch_bytes(int device):
    """What PyTorch has taken through our hooks, from whatever resource."""
    cdef rmm_ext_usage usage
    with nogil:
        rmm_ext_get_usage(device, &usage)
    return usage.torch_bytes


def has_resource(int device):
    """Whether a resource has been set for the device, or C++ code has used its default one."""
    return is_in_registry(device)


def apply_torch_settings(
    int device, double collection_threshold, bool expandable_segments, bool reuse_in_capture
):
    with nogil:
        rmm_ext_apply_settings(device, collection_threshold, expandable_segments, reuse_in_capture)


start_keeping(get_per_device_resource, Uninterrupted(list.clear))
atexit.register(lambda: stop_keeping())
