"""Tells the simulator what each of PyTorch's ops reads and writes, and how long it takes."""

import ctypes
import functools
from array import array
from typing import Any

import torch

from ..environment import is_on
from . import pricing, touching
from .touching import Touch

_library = ctypes.PyDLL("libcuda.so.1")

# Call before the op, so that what it launches counts towards its price.
begin = _library.simcuda_begin_op

_declare = _library.simcuda_declare
_declare.restype = None
_declare.argtypes = [
    ctypes.c_char_p,
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_double,
    ctypes.c_void_p,
    ctypes.c_size_t,
]

_is_on = functools.cache(is_on)  # first asked when CUDA has started
_used_devices: set[int] = set()


def _words(touched: list[Touch]) -> list[int]:
    words: list[int] = []
    for tensor, _, writes, (run, axes, _) in touched:
        words += tensor.data_ptr(), run, writes, len(axes) // 2, *axes
    return words


def _keep_backward_in_order(devices: set[int]) -> None:
    """Autograd has a thread for each device, and two would share the host's time line by chance."""
    _used_devices.update(devices)
    if len(_used_devices) > 1:
        torch._C._set_multithreading_enabled(False)


def _finish_now(result: Any) -> None:
    """gloo's threads would otherwise queue their part whenever the system ran them."""
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()


def declare(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Call after the op, with its own CUDA tensors, on its thread and its stream."""
    if not (touched := touching.touches(func, args, kwargs, result)):
        return
    device = touched[0].tensor.get_device()
    devices = {touch.tensor.get_device() for touch in touched}
    group = None
    if func.namespace == "c10d":
        boxed = touching.argument(func, args, kwargs, "process_group")
        group = None if boxed is None else torch.distributed.ProcessGroup.unbox(boxed)
    over_gloo = group is not None and group.name() == "gloo"
    # These work through copies on streams of their own choosing, which the driver has seen.
    if len(devices) > 1 or over_gloo:
        touched = []

    seconds = 0.0
    if _is_on("clock"):
        _keep_backward_in_order(devices)
        if over_gloo:
            _finish_now(result)
        elif touched and group:
            seconds = pricing.collective_seconds(func, group.size(), touched)
        elif touched:
            seconds = pricing.kernel_seconds(func, args, kwargs, result, touched)
    words = array("l", _words(touched) if _is_on("races") else ())
    stream = torch._C._cuda_getCurrentRawStream(device)
    _declare(func.name().encode(), device, stream, seconds, *words.buffer_info())
