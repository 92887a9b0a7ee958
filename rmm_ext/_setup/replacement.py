"""Says when something replaces the pool, and has the pool give up its idle pages.

One live block can keep a replaced pool for long. But a library may also swap in a resource for one
call and then put the pool back, which should cost nothing.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator

from rmm_ext._native import _cuda
from rmm_ext._native._resource import (
    VirtualPoolMemoryResource,
    draws_on_ours,
    layers,
    resource_of,
    set_resource,
    trim_device,
)
from rmm_ext._setup import stats  # under `run`, this module is imported while that one is

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
import rmm
from rmm.mr import DeviceMemoryResource

from rmm_ext._compat import rmm_replacement
from rmm_ext._compat.rapids import cudf_pandas

_restorable: set[int] = set()  # the GPUs whose resource the program has had in its hands
_has_told = False


@functools.cache
def watch() -> None:
    rmm_replacement.install(_replacing, lambda device: _restorable.add(_or_current(device)))
    rmm.register_reinitialize_hook(_before_rmm_reinitialize)


def install(device: int, resource: DeviceMemoryResource) -> None:
    """A replacement that the program has asked rmm_ext for."""
    replaced = layers(device)[-1]
    set_resource(device, cudf_pandas.beside_managed_memory(device, resource))
    _restorable.discard(device)
    _retire(device, replaced)


def run_programs_hooks() -> None:
    """Those that the program has registered for `rmm.reinitialize()`."""
    rmm_replacement.run_reinitialize_hooks(but=_before_rmm_reinitialize)


def _before_rmm_reinitialize() -> None:
    """It drops the resource of every device, named or not."""
    for device in range(0 if _cuda.forked() else _cuda.device_count()):
        trim_device(device)
        if draws_on_ours(resource_of(device)):
            _tell("rmm.reinitialize() replaces the pool of every GPU")


def _or_current(device: int | None) -> int:
    return (_cuda.current_device() or 0) if device is None else device


@contextlib.contextmanager
def _replacing(device: int | None) -> Iterator[None]:
    device = _or_current(device)
    replaced, was_ours = layers(device)[-1], draws_on_ours(resource_of(device))
    yield
    if was_ours and not draws_on_ours(resource_of(device)):
        _tell(f"a {type(layers(device)[-1]).__name__} replaces the pool of GPU {device}")
    _retire(device, replaced)
    _restorable.add(device)


def _retire(device: int, replaced: DeviceMemoryResource) -> None:
    if replaced is layers(device)[-1] or _cuda.forked():
        return
    if not isinstance(replaced, VirtualPoolMemoryResource):
        return
    last = replaced._glance()
    stats.end_peaks(device, last)
    idle = (last.held_bytes or 0) - (last.live_bytes or 0)
    # Its successor cannot ask for the idle pages, so they stay only while as much again is free.
    if device not in _restorable or (idle > 0 and idle > _cuda.free_memory(device)):
        replaced.trim()


def _tell(what: str) -> None:
    global _has_told
    if _has_told:
        return
    _has_told = True
    frame = sys._getframe()
    own = ("rmm", "rmm_ext", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in own:
        frame = frame.f_back
    print(
        f"rmm_ext: {what}, at {frame.f_code.co_filename}:{frame.f_lineno}. Until the pool is put "
        "back, new memory does not come from it, so its cap and pause() do not apply. "
        "rmm_ext.reinitialize() installs a new pool.",
        file=sys.stderr,
    )
