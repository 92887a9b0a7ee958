"""Building one RMM resource for each device, and installing them all or none."""

import functools
import multiprocessing
import os
import threading
import warnings
from collections.abc import Iterable
from typing import Literal

from rmm_ext._base.errors import CudaError
from rmm_ext._base.options import Options, ResourceFactory, parse_options
from rmm_ext._base.sizes import RMM_ALIGNMENT, SizeLike, format_bytes
from rmm_ext._native import _cuda
from rmm_ext._native._resource import PoolMemoryResource, VirtualPoolMemoryResource, trim_device
from rmm_ext._placement import launchers
from rmm_ext._placement.devices import DeviceLike, parse_devices
from rmm_ext._setup import answering, replacement, sampling
from rmm_ext._setup.stats import stats

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
import rmm
from rmm.mr import DeviceMemoryResource

from rmm_ext._compat import rapids, rmm_callbacks

_NOT_SUPPORTED = 801  # as the driver numbers it

installing = threading.RLock()
installed: dict[int, Options] = {}  # those of the last resource that we gave each device


def reinitialize(
    pool_allocator: bool | None = None,
    managed_memory: bool = False,
    initial_pool_size: SizeLike | None = None,
    maximum_pool_size: SizeLike | None = None,
    devices: "DeviceLike | Iterable[DeviceLike] | Literal['all'] | None" = None,
    logging: bool = False,
    log_file_name: str | os.PathLike[str] | None = None,
    *,
    pool: str | None = "virtual",
    resource_factory: ResourceFactory | None = None,
    cross_stream_reuse: bool | None = True,
    move_pages: bool | None = True,
    stacks: str | None = "sampled",
    overflow: SizeLike | None = None,
) -> None:
    """Installs a new RMM resource on each device. A call that fails changes nothing.

    Blocks from the resources that are replaced stay valid, and go back to them when freed.
    For every argument, None means the default.

    Args:
        pool_allocator: Whether to pool; by default, unless `managed_memory` is set.
        managed_memory: Use `cudaMallocManaged`. A pool over it is RMM's classic one.
        initial_pool_size: Bytes, text such as "2GB", or a share of the device ("80%", 0.8).
        maximum_pool_size: In the same forms; no limit by default.
        devices: An index, "cuda:1", a `torch.device`, a sequence of these, or "all". By default
            the only visible GPU, else the one already selected, else the rank's, else 0.
        logging: Log every allocation and free, as RMM does.
        log_file_name: Where to; by default `RMM_LOG_FILE`. The rank and device are added.
        pool: "virtual" for `VirtualPoolMemoryResource`, "rmm" for RMM's classic pool.
        resource_factory: Builds any RMM resource; called with each device active in turn.
        cross_stream_reuse: Let one stream use memory that another has freed.
        move_pages: Move idle pages under a request that fits no gap, rather than grow.
        stacks: Which blocks get the line that made them, for `explain()` and out-of-memory errors:
            "sampled", "all" or "off".
        overflow: How much host memory may back each device's blocks once it is full, in the forms
            of `initial_pool_size`. None by default.
    """
    options = parse_options(
        pool_allocator,
        managed_memory,
        initial_pool_size,
        maximum_pool_size,
        logging,
        log_file_name,
        pool=pool,
        resource_factory=resource_factory,
        cross_stream_reuse=cross_stream_reuse,
        move_pages=move_pages,
        stacks=stacks,
        overflow=overflow,
    )
    install(options, parse_devices(devices))


def install(options: Options, devices: list[int]) -> None:
    with installing:
        for device, resource in build_resources(options, devices, run_hooks=True).items():
            with _cuda.activated(device):  # for the destructor of the resource it replaces
                replacement.install(device, resource)
            installed[device] = options


def build_resources(
    options: Options, devices: list[int], *, run_hooks: bool
) -> dict[int, DeviceMemoryResource]:
    sizes = {device: options.sizes.on(device, _cuda.total_memory(device)) for device in devices}
    sampling.check_frames(options)
    rmm_callbacks.install()
    built: dict[int, DeviceMemoryResource] = {}
    try:
        for device in devices:
            with _cuda.activated(device):
                built[device] = _build(options, device, *sizes[device])
        if run_hooks:
            replacement.run_programs_hooks()
        if options.log_file_name:  # last, because opening a log empties it
            for device in devices:
                with _cuda.activated(device):
                    built[device] = _with_log(built[device], options.log_file_name)
    except BaseException:
        for device in list(built):  # now: the traceback would keep them and their memory
            with _cuda.activated(device):
                del built[device]
        raise
    replacement.watch()
    answering.announce()
    rapids.install()
    for device in devices:
        sampling.apply(options, device)
    return built


def _build(
    options: Options, device: int, initial: int | None, maximum: int | None
) -> DeviceMemoryResource:
    if options.resource_factory:
        resource = options.resource_factory()
        if not isinstance(resource, DeviceMemoryResource):
            raise TypeError(
                f"resource_factory returned a {type(resource).__name__} for GPU {device}. "
                "It must return an rmm.mr.DeviceMemoryResource."
            )
        return resource
    upstream = rmm.mr.ManagedMemoryResource if options.managed_memory else rmm.mr.CudaMemoryResource
    if not options.pool:
        return upstream()
    if initial and not options.managed_memory:
        _make_room_for(initial, device)
    if options.pool == "virtual":
        if _cuda.supports_virtual_memory(device):
            return VirtualPoolMemoryResource(
                initial,
                maximum,
                cross_stream_reuse=options.cross_stream_reuse,
                move_pages=options.move_pages,
                overflow=options.keywords["overflow"],
            )
        if options.overflow:
            raise CudaError(
                f"GPU {device} has no virtual memory management, so host memory cannot back its "
                "blocks. Leave overflow out.",
                _NOT_SUPPORTED,
                device,
            )
        _warn_of_classic_pool()
        initial = initial or 0
    return _classic_pool(upstream(), device, initial, maximum)


def _make_room_for(initial: int, device: int) -> None:
    """The pool that is being replaced may hold, idle, what its successor needs."""
    free = _cuda.obtainable_memory(device)
    if initial <= free:
        return
    old = stats(device)
    idle = (
        0 if old.live_bytes is None or old.held_bytes is None else old.held_bytes - old.live_bytes
    )
    if initial > free + idle:
        raise MemoryError(
            f"initial_pool_size is {format_bytes(initial)}, but GPU {device} has "
            f"{format_bytes(free + idle)} available. Lower it, or leave it out: the pool grows."
        )
    trim_device(device)


def _classic_pool(
    upstream: DeviceMemoryResource, device: int, initial: int | None, maximum: int | None
) -> DeviceMemoryResource:
    if initial is None:
        initial = _cuda.free_memory(device) // 2  # RMM's default
    initial += -initial % RMM_ALIGNMENT
    if maximum is not None:
        maximum -= maximum % RMM_ALIGNMENT
        initial = min(initial, maximum)
    return PoolMemoryResource(upstream, initial, maximum)


@functools.cache
def _warn_of_classic_pool() -> None:
    warnings.warn(
        "This GPU has no virtual memory management, so rmm_ext uses RMM's classic pool, which can "
        'fragment and cannot be trimmed. Pass pool="rmm" to choose that without this warning.',
        RuntimeWarning,
        stacklevel=1,
    )


def _with_log(resource: DeviceMemoryResource, name: str) -> DeviceMemoryResource:
    stem, extension = os.path.splitext(name)
    try:
        return rmm.mr.LoggingResourceAdaptor(resource, stem + _process_tag() + extension)
    except RuntimeError as error:
        del resource
        raise OSError(f"log_file_name={name!r} cannot be written ({error}).") from None


def _process_tag() -> str:
    """Tells apart processes that may see their GPUs under one index."""
    found = launchers.detect()
    tag = "" if found.rank is None or found.world_size == 1 else f".rank{found.rank}"
    # Spawned workers share their parent's variables, and Ray's actors have none.
    if multiprocessing.parent_process() or found.rank is None:
        tag += f".pid{os.getpid()}"
    return tag
