"""A snapshot has the state at its end and perhaps the latest events. This works out the start."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rmm_ext._trace.analysis.envelope import Numbers
from rmm_ext._trace.analysis.phases import Phase
from rmm_ext._trace.format import Kind
from rmm_ext._trace.format.events import EVENT, Events
from rmm_ext._trace.format.reader import BYTES_LIMIT
from rmm_ext._trace.snapshot.tables import Action, Device, Rows

_ALIGNMENT = 512  # of both allocators' blocks
_LONGEST_MICROSECONDS = 1 << 51
_LEAST_ALLOCATIONS = 8  # torch's older call keeps one entry by default


@dataclass(frozen=True)
class Capacity:
    """At the last failed request, `event`, the held and the free memory added up to `bytes`."""

    bytes: int
    event: int


@dataclass(frozen=True)
class History:
    """The events of one device."""

    events: Events  # the older blocks, the bytes held at the start, and then what happened
    start: int  # the index of what happened first
    private_segments: Rows  # by address; `time` is the index of the event that made each, or -1
    capacity: Capacity | None
    agrees_with_end: bool
    is_timed: bool
    is_of_pass: npt.NDArray[np.bool_]  # by event: a forward or a backward pass made the block

    @property
    def has_allocations(self) -> bool:
        return bool((self.events["kind"] == Kind.ALLOCATE).any())

    @property
    def is_too_short(self) -> bool:
        """Whether it shows only the end of the job, and so not its peak."""
        count = int((self.events["kind"] == Kind.ALLOCATE).sum())
        return count < (_LEAST_ALLOCATIONS if self.start > 1 else 1)


def first_time(devices: list[Device]) -> int:
    times = [device.history["time"] for device in devices if _has_times(device.history)]
    return min((int(column[column > 0].min()) for column in times), default=0)


def rebuild(index: int, device: Device, time_zero: int, phases: Numbers) -> History:
    """`phases` has the phase of each origin."""
    rows, end = _with_one_free_each(device.history), device.end
    older, agrees = _older_blocks(rows, end[end["action"] == Action.BLOCK])
    held = _held_bytes(rows, end)
    start = len(older) + 1

    events = np.zeros(start + len(rows), EVENT)
    events["device"] = index
    events["is_torch"] = events["weight"] = 1
    for part, source in ((events[: start - 1], older), (events[start:], rows)):
        for field in ("address", "bytes", "stream", "origin"):
            part[field] = source[field]
    kinds = np.full(max(Action) + 1, Kind.HELD)
    kinds[[Action.ALLOCATE, Action.FREE]] = Kind.ALLOCATE, Kind.FREE
    kinds[Action.FAIL] = Kind.OUT_OF_MEMORY
    kinds[Action.STEP] = Kind.STEP
    events["kind"] = np.concatenate([[Kind.LIVE] * len(older), [Kind.HELD], kinds[rows["action"]]])
    events["time"][start:] = _nanoseconds(rows, time_zero)

    is_total = events["kind"] == Kind.HELD
    is_block = np.isin(events["kind"], (Kind.LIVE, Kind.ALLOCATE, Kind.FREE))
    events["bytes"][is_block] = (
        (events["bytes"][is_block] + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    )
    events["bytes"][is_total] = held[is_total[start - 1 :]]
    events["address"][~is_block] = 0
    private, capacity = (
        _private_segments(rows, end, start),
        _capacity_at_failure(rows, held[1:], start),
    )
    is_of_pass = np.isin(phases, (Phase.FORWARD, Phase.BACKWARD))[events["origin"]]
    return History(events, start, private, capacity, agrees, _has_times(rows), is_of_pass)


def _has_times(rows: Rows) -> bool:
    """Snapshots of torch 2.1 have no times."""
    return bool((rows["time"] > 0).any())


def _with_one_free_each(rows: Rows) -> Rows:
    """A block's memory is in use until its free completes, but a history may leave that out."""
    requested = rows["action"] == Action.FREE_REQUESTED
    if (rows["action"] == Action.FREE).any():
        completed: Rows = rows[~requested]
        return completed
    rows = rows.copy()
    rows["action"][requested] = Action.FREE
    return rows


def _older_blocks(rows: Rows, last_blocks: Rows) -> tuple[Rows, bool]:
    """The blocks that predate the history: freed in it but never allocated, or never in it.

    Also returns whether the events then lead to the blocks at the end.
    """
    moves = rows[np.isin(rows["action"], (Action.ALLOCATE, Action.FREE))]
    touched, first = np.unique(moves["address"], return_index=True)
    freed = moves[first[moves["action"][first] == Action.FREE]]
    is_touched = np.isin(last_blocks["address"], touched)

    _, last = np.unique(moves["address"][::-1], return_index=True)
    left = touched[moves["action"][::-1][last] == Action.ALLOCATE]
    agrees = np.array_equal(left, np.sort(last_blocks["address"][is_touched]))
    older: Rows = np.concatenate([freed, last_blocks[~is_touched]])
    return older[np.argsort(older["address"], kind="stable")], agrees


def _held_bytes(rows: Rows, end: Rows) -> npt.NDArray[np.int64]:
    """At the start, and after each row."""
    grown, shrunk = rows["action"] == Action.GROW, rows["action"] == Action.SHRINK
    change = np.cumsum(np.append(0, rows["bytes"] * grown - rows["bytes"] * shrunk))
    at_end = end["bytes"][end["action"] != Action.BLOCK].sum()
    held: npt.NDArray[np.int64] = change + max(at_end - change[-1], -change.min())
    return held


def _nanoseconds(rows: Rows, time_zero: int) -> npt.NDArray[np.int64]:
    if not _has_times(rows):
        return np.arange(1, len(rows) + 1) * 1000
    elapsed = np.minimum(np.maximum(rows["time"], time_zero) - time_zero, _LONGEST_MICROSECONDS)
    return np.maximum.accumulate(elapsed) * 1000  # threads and cores can disagree a little


def _private_segments(rows: Rows, end: Rows, start: int) -> Rows:
    segments = np.sort(end[end["action"] == Action.PRIVATE_SEGMENT], order="address")
    grown = np.flatnonzero(rows["action"] == Action.GROW)
    made = dict(zip(rows["address"][grown].tolist(), (grown + start).tolist(), strict=True))
    segments["time"] = [made.get(address, -1) for address in segments["address"].tolist()]
    return segments


def _capacity_at_failure(rows: Rows, held: npt.NDArray[np.int64], start: int) -> Capacity | None:
    if not len(failures := np.flatnonzero(rows["action"] == Action.FAIL)):
        return None
    last = int(failures[-1])
    free_bytes, requested = int(rows["address"][last]), int(rows["bytes"][last])
    # If enough was free, a memory fraction refused it, and the snapshot lacks that limit.
    if not 0 <= free_bytes < min(requested, BYTES_LIMIT):
        return None
    return Capacity(int(held[last]) + free_bytes, last + start)
