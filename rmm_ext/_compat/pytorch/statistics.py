"""`torch.cuda.memory_stats` and all that rests on it, for when the adaptor cannot be had.

torch's plug-in allocator raises there, so its functions are wrapped to read the core's accounts.
Tried on torch 2.10, 2.11, 2.14 and 2.16.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from rmm_ext._adaptor import choice, core
from rmm_ext._compat.patching import wrap

# In the order of rmm_ext_statistics, in bindings/api.h.
_COUNTED = (
    "allocation",
    "allocated_bytes",
    "active",
    "active_bytes",
    "requested_bytes",
    "segment",
    "reserved_bytes",
)
_SIZES = ("all", "small_pool", "large_pool")
_READINGS = ("current", "peak", "allocated", "freed")


class _Statistics(ctypes.Structure):
    _fields_ = (
        ("counted", ctypes.c_int64 * len(_READINGS) * len(_SIZES) * len(_COUNTED)),
        ("retries", ctypes.c_int64),
        ("failures", ctypes.c_int64),
    )


def _read(device: int) -> dict[str, Any]:
    get = core.symbols().rmm_ext_get_statistics
    get.restype = _Statistics
    accounts = get(device)
    stats: dict[str, Any] = {
        name: {
            size: dict(zip(_READINGS, readings, strict=True))
            for size, readings in zip(_SIZES, by_size, strict=True)
        }
        for name, by_size in zip(_COUNTED, accounts.counted, strict=True)
    }
    for name in ("inactive_split", "inactive_split_bytes"):
        stats[name] = {size: dict.fromkeys(_READINGS, 0) for size in _SIZES}
    for name in ("oversize_allocations", "oversize_segments"):
        stats[name] = dict.fromkeys(_READINGS, 0)
    return stats | {
        "num_alloc_retries": accounts.retries,
        "num_ooms": accounts.failures,
        "num_oom_rejections": 0,
        "num_sync_all_streams": 0,
        "num_device_alloc": stats["segment"]["all"]["allocated"],
        "num_device_free": stats["segment"]["all"]["freed"],
        "max_split_size": -1,
    }


def _for_device(ours: Callable[[int], Any], original: Callable[..., Any], device: int) -> Any:
    if not choice.serves_torch():
        return original(device)
    # The core's exceptions cannot pass through ctypes.
    if torch.cuda._is_in_bad_fork() or not 0 <= device < torch._C._cuda_getDeviceCount():
        raise RuntimeError(f"Invalid device argument {device}: did you call init?")
    return ours(device)


def _for_all_devices(ours: Callable[[], Any], original: Callable[[], Any]) -> Any:
    return ours() if choice.serves_torch() else original()


def install() -> None:
    reset_peaks = core.symbols().rmm_ext_reset_peaks
    reset_totals = core.symbols().rmm_ext_reset_totals
    reset_peaks.restype = reset_totals.restype = None
    replacements: dict[str, Callable[[int], Any]] = {
        "_cuda_memoryStats": _read,
        "_cuda_resetPeakMemoryStats": reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": reset_totals,
        "_accelerator_getDeviceStats": _read,
        "_accelerator_resetPeakStats": reset_peaks,
        "_accelerator_resetAccumulatedStats": reset_totals,
    }
    for name, ours in replacements.items():
        wrap(torch._C, name, functools.partial(_for_device, ours))
    for name, public in (
        ("_accelerator_isAllocatorInitialized", torch.cuda.is_initialized),
        ("_accelerator_emptyCache", torch.cuda.empty_cache),
    ):
        wrap(torch._C, name, functools.partial(_for_all_devices, public))
