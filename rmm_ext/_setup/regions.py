"""Keeping memory apart by name, and handing it to the driver for a while."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rmm_ext._adaptor.choice import serves_torch
from rmm_ext._base.options import check_flag
from rmm_ext._base.sizes import format_bytes
from rmm_ext._compat.pytorch import backward, caches, nccl
from rmm_ext._native import _regions
from rmm_ext._native._resource import DeferredResource, VirtualPoolMemoryResource
from rmm_ext._placement.devices import DeviceLike, parse_device
from rmm_ext._setup.stats import layers

_LONGEST_NAME = 200
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Region(_regions.Entrance):
    """A context manager and decorator, which any thread may enter any number of times."""

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if (
            inspect.isgeneratorfunction(function)
            or inspect.iscoroutinefunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise TypeError(
                f"rmm_ext.region cannot decorate {function!r}, whose body runs only after the call "
                "has returned. Put `with rmm_ext.region(name)` around what it allocates."
            )

        @functools.wraps(function)
        def inside(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with self:
                return function(*arguments, **keywords)

        return inside


def region(name: str, *, legacy_ipc: bool = False) -> _Region:
    """What any library allocates inside, on any GPU, belongs to the region.

    That includes the backward pass of a `backward()` called inside, and graphs captured inside, but
    not other threads, nor what runs while a generator or coroutine is suspended inside. The
    innermost region wins, and a name can be entered again. With `legacy_ipc` the memory comes from
    cudaMalloc, and cannot be paused.
    """
    backward.want()
    return _Region(_checked(name), check_flag("legacy_ipc", legacy_ipc))


def pause(name: str | None = None, *, keep: bool = True, device: "DeviceLike | None" = None) -> int:
    """Gives a region's pages, or the whole pool's, to the driver, and returns the bytes.

    It waits for queued work. `keep` saves the contents on the host, and raises MemoryError if there
    is no room. Addresses stay valid, but no kernel may touch them until `resume`.
    """
    region_name, keep = _name_or_all(name), check_flag("keep", keep, default=True)
    index = parse_device(device)
    _require_our_pool(index)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and not serves_torch():
        warnings.warn(
            "PyTorch has its own allocator, so its tensors are not paused. Call rmm_ext.setup() "
            "before PyTorch first uses the GPU.",
            RuntimeWarning,
            stacklevel=2,
        )
    released, left = _regions.pause(index, region_name, keep, nccl.registers_graphs())
    caches.after_pause(index, of_region=name is not None, keep=keep)
    if left:
        warnings.warn(
            f"{format_bytes(left)} of live memory on GPU {index} was not paused, because it comes "
            "from cudaMalloc, as expandable_segments:False or a library had asked. Allocate what "
            "is to be paused inside `with rmm_ext.region(name)`.",
            RuntimeWarning,
            stacklevel=2,
        )
    return released


def resume(name: str | None = None, *, device: "DeviceLike | None" = None) -> None:
    """Brings a region's pages, or all that are paused, back at the same addresses.

    If they do not all fit it raises MemoryError, loses nothing, and can be called again.
    """
    region_name, index = _name_or_all(name), parse_device(device)
    if not _regions.resume(index, region_name):  # a pool that was replaced while paused resumes too
        _require_our_pool(index)


def _require_our_pool(device: int) -> None:
    resource = layers(device)[-1]
    if not isinstance(resource, VirtualPoolMemoryResource | DeferredResource):
        raise RuntimeError(
            f"Only rmm_ext's pool can be paused and resumed, and the resource of GPU {device} is a "
            f"{type(resource).__name__}. Call rmm_ext.setup() with the default pool, before "
            "allocating."
        )


def _name_or_all(name: object) -> str:
    return "" if name is None else _checked(name)


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f'A region\'s name is text, such as "weights", not {name!r}.')
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise ValueError(
            f"A region's name has 1 to {_LONGEST_NAME} printable characters, "
            f"unlike {name[:_LONGEST_NAME]!r}."
        )
    return str.__str__(name)  # an enumeration's member stands for its text
