"""What a device's resource holds, and giving memory back."""

from collections.abc import Callable
from dataclasses import replace

from rmm_ext._adaptor.choice import serves_torch
from rmm_ext._base.stats_record import Stats
from rmm_ext._native._resource import (
    DeferredResource,
    VirtualPoolMemoryResource,
    layers,
    torch_bytes,
    trim_device,
)
from rmm_ext._placement.devices import DeviceLike, parse_device

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
from rmm import mr

_ZERO_BEFORE_USE = (
    "live_bytes",
    "peak_live_bytes",
    "held_bytes",
    "peak_held_bytes",
    "torch_live_bytes",
    "failed_requests",
    "paused_bytes",
    "host_copy_bytes",
    "overflow_bytes",
)

# By device: the highest peaks that `reset_peak` or a new resource has ended.
_ended_peaks: dict[int, Stats] = {}
# RMM's counter cannot be reset, so its peak tells nothing until it moves. By device: the counter's
# id, as a reference would keep a replaced resource alive, and that peak.
_stale_peaks: dict[int, tuple[int, int] | None] = {}


def stats(device: "DeviceLike | None" = None) -> Stats:
    """The state of the device's resource; by default this process's own device."""
    return _read(parse_device(device), VirtualPoolMemoryResource.stats)


def glance(device: int) -> Stats:
    """The same with no driver call, for a thread that watches the job."""
    return _read(device, VirtualPoolMemoryResource._glance)


def reset_peak(device: "DeviceLike | None" = None) -> None:
    """Restarts the peaks of `stats()` from the present figures. PyTorch's own are not reset."""
    index = parse_device(device)
    end_peaks(index, _read(index, VirtualPoolMemoryResource._reset_peak))
    if counter := _counter(layers(index)):
        counts = counter.allocation_counts
        is_past = counts.peak_bytes > counts.current_bytes
        _stale_peaks[index] = (id(counter), counts.peak_bytes) if is_past else None


def end_peaks(device: int, last: Stats) -> None:
    _ended_peaks[device] = _with_higher_peaks(last, _ended_peaks.get(device, last))


def with_whole_run_peaks(now: Stats) -> Stats:
    """With the peaks of before any `reset_peak` or swap, if this resource can tell its own."""
    whole = _with_higher_peaks(now, _ended_peaks.get(now.device, now))
    return replace(
        now,
        peak_live_bytes=None if now.live_bytes is None else whole.peak_live_bytes,
        peak_held_bytes=None if now.held_bytes is None else whole.peak_held_bytes,
    )


def _with_higher_peaks(now: Stats, ended: Stats) -> Stats:
    def higher(*peaks: int | None) -> int | None:
        return max((peak for peak in peaks if peak is not None), default=None)

    return replace(
        now,
        peak_live_bytes=higher(now.peak_live_bytes, ended.peak_live_bytes),
        peak_held_bytes=higher(now.peak_held_bytes, ended.peak_held_bytes),
    )


def _read(device: int, read_pool: Callable[[VirtualPoolMemoryResource], Stats]) -> Stats:
    *adaptors, resource = layers(device)
    if isinstance(resource, VirtualPoolMemoryResource):
        return replace(read_pool(resource), device=device)
    known: dict[str, int | None] = {}
    if counter := _counter(adaptors):
        counts = counter.allocation_counts
        known["live_bytes"] = counts.current_bytes
        if _stale_peaks.get(device) != (id(counter), counts.peak_bytes):
            known["peak_live_bytes"] = counts.peak_bytes
    if isinstance(resource, mr.PoolMemoryResource):  # it never shrinks
        known["held_bytes"] = known["peak_held_bytes"] = resource.pool_size()
    if isinstance(resource, DeferredResource):
        known = dict.fromkeys(_ZERO_BEFORE_USE, 0)
    elif serves_torch():
        known["torch_live_bytes"] = torch_bytes(device)
    return Stats(device=device, resource=type(resource).__name__, **known)


def _counter(found: list[mr.DeviceMemoryResource]) -> mr.StatisticsResourceAdaptor | None:
    """The innermost, which sees the most."""
    return next((r for r in reversed(found) if isinstance(r, mr.StatisticsResourceAdaptor)), None)


def trim(device: "DeviceLike | None" = None) -> int:
    """Gives the device's idle pages back to the driver, and returns the bytes.

    It also frees the host memory that was kept for the next pause. It may wait for the device.
    While a graph is being captured there, it does nothing.
    """
    return trim_device(parse_device(device))
