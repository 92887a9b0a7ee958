"""What our pool would hold for a snapshot's requests, by a dry run."""

import functools
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rmm_ext._native._dry_run import DryRun
from rmm_ext._trace.format import Kind
from rmm_ext._trace.format.events import Events
from rmm_ext._trace.snapshot.history import History
from rmm_ext._trace.snapshot.limits import in_child, resource_limits

# A snapshot lacks the card's size. Assume a large card, on which the pool holds the most.
_LEAST_CAPACITY = 80 << 30
_BASE_SECONDS, _SECONDS_PER_EVENT = 5, 200e-6
_BASE_BYTES, _BYTES_PER_EVENT = 256 << 20, 1024
_FREE, _TRIM = -1, -2

_Requests = npt.NDArray[np.int64]  # rows of a block, its bytes or _FREE or _TRIM, and its stream


@dataclass(frozen=True)
class Estimate:
    # Whether a stream can take another's memory depends on timing, which no snapshot has.
    least_held_bytes: int
    most_held_bytes: int
    serves_failed_request: bool | None  # None unless the capacity at a failure is known


def estimate(history: History, peak_bytes: int, devices: int) -> Estimate:
    """Raises `LimitExceeded` if the dry run takes too long. The `devices` share the base time."""
    capacity = max(_LEAST_CAPACITY, 4 * peak_bytes)
    return in_child(functools.partial(_estimate, history, capacity, _BASE_SECONDS / devices))


def _estimate(history: History, capacity: int, base_seconds: float) -> Estimate:
    count = len(history.events) + len(history.private_segments)
    with resource_limits(
        cpu_seconds=base_seconds + _SECONDS_PER_EVENT * count,
        memory_bytes=_BASE_BYTES + _BYTES_PER_EVENT * count,
    ):
        requests = _requests(history, len(history.events))
        peaks = [_peak_held(DryRun(capacity), requests)]
        if len(np.unique(requests[:, 2])) > 1:
            peaks.append(_peak_held(DryRun(capacity, cross_stream_reuse=False), requests))
        return Estimate(min(peaks), max(peaks), _serves_failed_request(history))


def _serves_failed_request(history: History) -> bool | None:
    if (capacity := history.capacity) is None:
        return None
    failure, pool = history.events[capacity.event], DryRun(capacity.bytes)
    try:
        _peak_held(pool, _requests(history, capacity.event))
        pool.allocate(np.iinfo(np.int64).min, int(failure["bytes"]))  # any stream will do
    except MemoryError:
        return False
    return True


def _requests(history: History, until: int) -> _Requests:
    """Graph pools and MemPools keep whole segments under rmm_ext too, so request the segments."""
    events, private = history.events[:until], history.private_segments
    kind, address = events["kind"], events["address"].astype(np.int64)
    is_request = np.isin(kind, (Kind.LIVE, Kind.ALLOCATE, Kind.FREE))
    if len(private):
        nearest = private[np.maximum(np.searchsorted(private["address"], address, "right") - 1, 0)]
        offset = address - nearest["address"]
        is_inside = (offset >= 0) & (offset < nearest["bytes"])
        is_request &= ~is_inside | (np.arange(until) < nearest["time"])
    private = private[private["time"] < until]

    sizes = np.where(kind == Kind.FREE, _FREE, events["bytes"].astype(np.int64))
    sizes[trims := _trims(events)] = _TRIM
    is_request[trims] = True
    blocks = np.column_stack([address, sizes, events["stream"].astype(np.int64)])[is_request]
    segments = np.column_stack([~private["address"], private["bytes"], private["stream"]])
    order = np.argsort(np.append(np.flatnonzero(is_request), private["time"]), kind="stable")
    requests: _Requests = np.concatenate([blocks, segments])[order]
    requests[:, 2] = np.unique(requests[:, 2], return_inverse=True)[1]
    return requests


def _trims(events: Events) -> npt.NDArray[np.intp]:
    """Where PyTorch began to give segments back: at `empty_cache()`, or on a full card."""
    totals = np.flatnonzero(events["kind"] == Kind.HELD)
    falls = totals[1:][np.diff(events["bytes"][totals].astype(np.int64)) < 0]
    return falls[np.diff(falls, prepend=-2) > 1]


def _peak_held(pool: DryRun, requests: _Requests) -> int:
    for part in np.array_split(requests, len(requests) // 65536 + 1):
        for block, size, stream in part.tolist():
            if size == _TRIM:
                pool.trim()
                continue
            pool.deallocate(block)  # also before an allocation, in case a free is missing
            if size != _FREE:
                pool.allocate(block, size, stream)
    return pool.stats()["peak_held_bytes"]
