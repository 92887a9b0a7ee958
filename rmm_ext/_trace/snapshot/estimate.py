"""What our pool would hold for a snapshot's requests, by a dry run."""

import functools
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import numpy.typing as npt

from rmm_ext._native._dry_run import DryRun
from rmm_ext._trace.analysis.usage import Usage
from rmm_ext._trace.format import Kind
from rmm_ext._trace.format.events import Events
from rmm_ext._trace.snapshot.history import History
from rmm_ext._trace.snapshot.limits import in_child, resource_limits
from rmm_ext._trace.snapshot.repeating import FREE, TRIM, Requests, each, numbered, repeated

# A snapshot lacks the card's size. Assume a large card, on which the pool holds the most.
_LEAST_CAPACITY = 80 << 30
_BASE_SECONDS, _SECONDS_PER_EVENT, _SECONDS_PER_REPEAT = 5, 200e-6, 20e-6
_BASE_BYTES, _BYTES_PER_EVENT = 256 << 20, 1024
# The pool may grow for as long as its steps call the driver, as they do after each empty_cache().
_QUIET_TURNS, _MOST_TURNS, _MOST_REPEATED_REQUESTS = 10, 200, 1_000_000
_SAME_PEAK = 1.01


@dataclass(frozen=True)
class Peak:
    live_bytes: int
    # Whether a stream can take another's memory depends on timing, which no snapshot has.
    least_held_bytes: int
    most_held_bytes: int
    is_rising: bool  # in the later half of the turns, and the pool never came to rest


@dataclass(frozen=True)
class Estimate:
    peak: Peak  # with the last step repeated, unless that makes more bytes live
    higher_peak: Peak | None  # if it does, as after a first step that has made optimizer state
    serves_failed_request: bool | None  # None unless the capacity at a failure is known


def estimate(history: History, usage: Usage, devices: int) -> Estimate:
    """Raises `LimitExceeded` if the dry run takes too long. The `devices` share the base time."""
    return in_child(functools.partial(_estimate, history, usage, _BASE_SECONDS / devices))


def _estimate(history: History, usage: Usage, base_seconds: float) -> Estimate:
    capacity = max(_LEAST_CAPACITY, 4 * usage.peak_held_bytes, 4 * usage.peak.live_bytes)
    start, end = _last_step(history, usage)
    turns = min(_MOST_TURNS, _MOST_REPEATED_REQUESTS // max(end - start, 1))
    count, repeats = 2 * len(history.events) + len(history.private_segments), turns * (end - start)
    with resource_limits(
        cpu_seconds=base_seconds + _SECONDS_PER_EVENT * count + _SECONDS_PER_REPEAT * repeats,
        memory_bytes=_BASE_BYTES + _BYTES_PER_EVENT * (count + repeats),
    ):
        once = _peak(_requests(history, len(history.events)), capacity)
        if usage.failures or not turns:  # the job did not go on, or is long enough as it is
            return Estimate(once, None, _serves_failed_request(history))
        recorded = _requests(history, end)
        requests = repeated(recorded, len(_requests(history, start)), turns)
        again = _peak(requests, capacity, np.split(requests[len(recorded) :], turns))
        if again.live_bytes > _SAME_PEAK * once.live_bytes:
            return Estimate(once, again, None)
        return Estimate(Peak(*map(max, astuple(once), astuple(again))), None, None)


def _last_step(history: History, usage: Usage) -> tuple[int, int]:
    """Its first event and the one after its last. With fewer than two, the whole history's."""
    kinds = history.events["kind"]
    # A verdict goes by backward passes if those are more, but several of them can make one step.
    ends = np.flatnonzero(kinds == Kind.STEP)
    if not len(ends) and len(allocations := np.flatnonzero(kinds == Kind.ALLOCATE)):
        ends = allocations[usage.steps.levels["low"]["allocation"]]
    if len(ends) < 2:
        return history.start, len(history.events)
    start, end = (ends[-2:] + 1).tolist()
    return start, end


def _peak(requests: Requests, capacity: int, turns: Sequence[Requests] = ()) -> Peak:
    """`turns` are the last of the `requests`, a step each."""
    parts = [requests[: len(requests) - sum(map(len, turns))], *turns]
    ways = (True, False) if len(np.unique(requests[:, 2])) > 1 else (True,)
    runs = [_until_quiet(DryRun(capacity, cross_stream_reuse=way), parts) for way in ways]
    held, is_rising = zip(*runs, strict=True)
    made = requests[requests[:, 1] >= 0]  # in the order of their numbers
    changes, is_free = np.maximum(requests[:, 1], 0), requests[:, 1] == FREE
    changes[is_free] = -made[np.searchsorted(made[:, 0], requests[is_free, 0]), 1]
    return Peak(int(np.cumsum(changes).max(initial=0)), min(held), max(held), any(is_rising))


def _until_quiet(pool: DryRun, parts: Sequence[Requests]) -> tuple[int, bool]:
    """The peak of held bytes, and whether it was still rising when the parts ran out."""
    held, calls = [], []
    for part in parts:
        held.append(_peak_held(pool, part))
        calls.append(pool.stats()["driver_calls"])
        if calls.count(calls[-1]) > _QUIET_TURNS:
            return held[-1], False
    return held[-1], held[-1] > _SAME_PEAK * held[len(held) // 2]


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


def _requests(history: History, until: int) -> Requests:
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

    sizes = np.where(kind == Kind.FREE, FREE, events["bytes"].astype(np.int64))
    sizes[trims := _trims(events)] = TRIM
    is_request[trims] = True
    streams, is_of_pass = events["stream"].astype(np.int64), history.is_of_pass[:until]
    blocks = np.column_stack([address, sizes, streams, is_of_pass])[is_request]
    columns = ~private["address"], private["bytes"], private["stream"], np.zeros(len(private), bool)
    segments = np.column_stack(columns)
    order = np.argsort(np.append(np.flatnonzero(is_request), private["time"]), kind="stable")
    requests: Requests = np.concatenate([blocks, segments])[order]
    requests[:, 2] = np.unique(requests[:, 2], return_inverse=True)[1]
    return numbered(requests)


def _trims(events: Events) -> npt.NDArray[np.intp]:
    """Where PyTorch began to give segments back: at `empty_cache()`, or on a full card."""
    totals = np.flatnonzero(events["kind"] == Kind.HELD)
    falls = totals[1:][np.diff(events["bytes"][totals].astype(np.int64)) < 0]
    return falls[np.diff(falls, prepend=-2) > 1]


def _peak_held(pool: DryRun, requests: Requests) -> int:
    for block, size, stream, _ in each(requests):
        if size == TRIM:
            pool.trim()
        elif size == FREE:
            pool.deallocate(block)
        else:
            pool.allocate(block, size, stream)
    return pool.stats()["peak_held_bytes"]
