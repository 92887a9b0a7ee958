"""Keeping memory apart by name, and handing it to the driver for a while."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rmm_ext._adaptor.choice import serves_torch
from rmm_ext._base.options import check_flag
from rmm_ext._compat.pytorch import backward, caches, nccl
from rmm_ext._native import _regions
from rmm_ext._native._resource import require_pausable
from rmm_ext._placement.devices import DeviceLike, parse_device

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
    is no room. That host memory is kept for the next pause, until `trim()`. Addresses stay valid,
    but no kernel may touch them until `resume`.
    """
    region_name, keep = _name_or_all(name), check_flag("keep", keep, default=True)
    index = parse_device(device)
    require_pausable(index)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and not serves_torch():
        warnings.warn(
            "PyTorch has its own allocator, so its tensors are not paused. Call rmm_ext.setup() "
            "before PyTorch first uses the GPU.",
            RuntimeWarning,
            stacklevel=2,
        )
    released = _regions.pause(index, region_name, keep, nccl.registers_graphs())
    caches.after_pause(index, of_region=name is not None, keep=keep)
    return released


def resume(name: str | None = None, *, device: "DeviceLike | None" = None) -> None:
    """Brings a region's pages, or all that are paused, back at the same addresses.

    If they do not all fit it raises MemoryError, loses nothing, and can be called again.
    """
    region_name, index = _name_or_all(name), parse_device(device)
    if not _regions.resume(index, region_name):  # a pool that was replaced while paused resumes too
        require_pausable(index)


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
