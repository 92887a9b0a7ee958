"""Checks a snapshot's dictionaries, and copies them into arrays."""

import enum
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from rmm_ext._trace.format.events import Origin
from rmm_ext._trace.format.reader import BYTES_LIMIT, DEVICE_LIMIT
from rmm_ext._trace.snapshot.loading import SMALLER, SOURCE, SnapshotError
from rmm_ext._trace.snapshot.origins import Origins

MAX_ENTRIES = 20_000_000  # of the histories, with the segments and their blocks

ROW = np.dtype(
    [(name, "i8") for name in ("action", "address", "bytes", "stream", "time", "origin")]
)
Rows = npt.NDArray[np.void]


class Action(enum.IntEnum):
    ALLOCATE = 1
    FREE_REQUESTED = 2
    FREE = 3
    GROW = 4
    SHRINK = 5
    FAIL = 6  # its address is the bytes that the driver had free, or -1
    # What there is at the end.
    BLOCK = 7
    SEGMENT = 8
    PRIVATE_SEGMENT = 9
    STEP = 10  # from the annotations


_ACTIONS = {
    "alloc": Action.ALLOCATE,
    "free_requested": Action.FREE_REQUESTED,
    "free_completed": Action.FREE,
    "free": Action.FREE,
    "segment_alloc": Action.GROW,
    "segment_map": Action.GROW,
    "segment_free": Action.SHRINK,
    "segment_unmap": Action.SHRINK,
    "oom": Action.FAIL,
}
_HELD = (Action.GROW, Action.SEGMENT, Action.PRIVATE_SEGMENT)
_WRONG_SHAPE = (AttributeError, KeyError, IndexError, OverflowError, TypeError)


@dataclass(frozen=True)
class Device:
    history: Rows  # times are in microseconds, and 0 if unknown
    end: Rows


@dataclass(frozen=True)
class Tables:
    devices: dict[int, Device]
    origins: list[Origin]


def tabulate(snapshot: object) -> Tables:
    segments, histories = _parts(snapshot)
    origins = Origins()
    ends: dict[int, array[int]] = defaultdict(lambda: array("q"))
    for index, segment in enumerate(segments):
        try:
            device = range(DEVICE_LIMIT).index(_number(segment.get("device", 0)))
            for row in _segment_rows(segment, origins):
                ends[device].extend(row)
        except (*_WRONG_SHAPE, ValueError):
            raise _damaged(f"segments[{index}]") from None
    devices, steps = {}, _step_times(snapshot)
    for device in range(DEVICE_LIMIT):
        name = f"device_traces[{device}]"
        entries = histories[device] if device < len(histories) else []
        history = _with_steps(_checked(_history_rows(entries, origins, name), name), steps)
        _mark_backward_passes(history, origins)
        end = _checked(ends[device], f"the segments of device {device}")
        if len(history) or len(end):
            devices[device] = Device(history, end)
    return Tables(devices, list(origins.numbers))


def _parts(snapshot: object) -> tuple[list[Any], list[list[Any]]]:
    if isinstance(snapshot, list):  # as torch.cuda.memory_snapshot() returns
        snapshot = {"segments": snapshot} if snapshot and _has_blocks(snapshot[0]) else None
    if not isinstance(snapshot, dict) or not isinstance(snapshot.get("segments"), list):
        raise SnapshotError(f"not a PyTorch memory snapshot: it has no segments. {SOURCE}")
    segments, histories = snapshot["segments"], snapshot.get("device_traces") or []
    if not isinstance(histories, list) or not all(isinstance(h, list) for h in histories):
        raise _damaged("device_traces")
    if len(histories) > DEVICE_LIMIT:
        raise SnapshotError(f"it has over {DEVICE_LIMIT} devices, which is the limit. {SOURCE}")
    # Shared lists would let a small file stand for any number of entries.
    lists = [*histories, *(segment["blocks"] for segment in segments if _has_blocks(segment))]
    filled = [id(entries) for entries in lists if entries]
    if len(set(filled)) < len(filled):
        raise SnapshotError(f"damaged: it lists the same blocks or history twice. {SOURCE}")
    if (count := len(segments) + sum(map(len, lists))) > MAX_ENTRIES:
        raise SnapshotError(
            f"it has {count:,} entries, and the limit is {MAX_ENTRIES:,}. {SMALLER}"
        )
    return segments, histories


def _mark_backward_passes(history: Rows, origins: Origins) -> None:
    """Autograd's threads run no Python, so without C++ frames their allocations have no stack."""
    is_allocation = history["action"] == Action.ALLOCATE
    if history["origin"][is_allocation].any():
        number = origins.numbers.setdefault(Origin(node="autograd"), len(origins.numbers))
        history["origin"][is_allocation & (history["origin"] == 0)] = number


def _step_times(snapshot: Any) -> npt.NDArray[np.int64]:
    """When the steps ended, of the class of optimizer that ended a step first."""
    annotations = snapshot.get("external_annotations") if isinstance(snapshot, dict) else None
    try:
        ends = [
            (note["name"], _number(note["time_us"]))
            for note in annotations or ()
            if note.get("stage") == "END" and note["name"].startswith("Optimizer.step#")
        ]
    except _WRONG_SHAPE:
        raise _damaged("external_annotations") from None
    return np.unique(np.array([time for name, time in ends if name == ends[0][0]], np.int64))


def _with_steps(history: Rows, times: npt.NDArray[np.int64]) -> Rows:
    clock = np.maximum.accumulate(history["time"])
    places = np.searchsorted(clock, times, side="right")
    # Annotations can be older than the history. Of steps with no event between, one is enough.
    is_new = (np.diff(places, prepend=0) > 0) & clock.any()
    steps = np.zeros(is_new.sum(), ROW)
    steps["action"], steps["time"] = Action.STEP, times[is_new]
    return np.insert(history, places[is_new], steps) if len(steps) else history


def _has_blocks(segment: object) -> bool:
    return isinstance(segment, dict) and isinstance(segment.get("blocks"), list)


def _segment_rows(segment: Any, origins: Origins) -> Iterator[tuple[int, ...]]:
    if not _has_blocks(segment):
        raise TypeError
    address, stream = _number(segment["address"]), segment.get("stream", 0)
    is_private = segment.get("segment_pool_id") not in (None, (0, 0), [0, 0])
    action = Action.PRIVATE_SEGMENT if is_private else Action.SEGMENT
    yield action, address, segment["total_size"], stream, 0, 0
    for block in segment["blocks"]:
        address, size = _number(block.get("address", address)), _number(block["size"])
        if block["state"] != "inactive":
            record = block["history"][0] if block.get("history") else block  # before torch 2.1
            requested = block.get("requested_size") or size
            yield Action.BLOCK, address, requested, stream, 0, origins.number(record.get("frames"))
        address += size


def _history_rows(entries: list[Any], origins: Origins, name: str) -> "array[int]":
    rows = array("q")
    allocate, fail = Action.ALLOCATE, Action.FAIL
    for index, entry in enumerate(entries):
        try:
            if not isinstance(word := entry["action"], str):
                raise TypeError
            if action := _ACTIONS.get(word):  # the others are marks and annotations
                address = entry.get("device_free", -1) if action is fail else entry["addr"]
                has_origin = action is allocate or action is fail
                origin = origins.number(entry.get("frames")) if has_origin else 0
                stream, time = entry.get("stream", 0), entry.get("time_us") or 0
                rows.extend((action, address, entry["size"], stream, time, origin))
        except _WRONG_SHAPE:
            raise _damaged(f"{name}[{index}]") from None
    return rows


def _checked(numbers: "array[int]", name: str) -> Rows:
    rows = np.frombuffer(numbers, ROW)
    real = rows["action"] != Action.FAIL
    out_of_range = real & ((rows["bytes"] >= BYTES_LIMIT) | (rows["address"] < 0))
    signs = np.isin(rows["action"], _HELD).astype(float) - (rows["action"] == Action.SHRINK)
    out_of_range |= np.abs(np.cumsum(signs * rows["bytes"])) >= BYTES_LIMIT
    if (out_of_range | (rows["bytes"] < 0)).any():
        raise SnapshotError(f"damaged: a size or an address in {name} is out of range. {SOURCE}")
    return rows


def _number(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise TypeError
    return value


def _damaged(place: str) -> SnapshotError:
    return SnapshotError(f"damaged: {place} lacks a field, or has one of the wrong type. {SOURCE}")
