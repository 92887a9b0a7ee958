"""A workload's allocations and frees in order, so that any allocator can be given the same ones."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np


class Action(IntEnum):
    ALLOCATE = 0
    FREE = 1
    END_STEP = 2
    ALLOCATE_BUFFER = 3  # an rmm.DeviceBuffer, not a tensor
    FREE_BUFFER = 4
    # The program's work and waits, which only modelled time needs.
    WORK = 5  # `block` is the host's nanoseconds, and `bytes` the GPU's
    RECORD = 6  # of an event; `block` numbers the record
    WAIT_FOR_RECORD = 7  # a stream waits; `bytes` is 1 in the last wait for that record
    AWAIT_RECORD = 8  # the same for the host
    AWAIT_STREAM = 9
    AWAIT_DEVICE = 10
    RECORD_STREAM = 11  # `block` is also used on `stream`
    # These every replay needs.
    EMPTY_CACHE = 12
    BEGIN_CAPTURE = 13  # of a graph, on `stream`; `block` numbers its pool
    END_CAPTURE = 14


_ALLOCATIONS = (Action.ALLOCATE, Action.ALLOCATE_BUFFER)
_FREES = (Action.FREE, Action.FREE_BUFFER)
_WAITS = (Action.WAIT_FOR_RECORD, Action.AWAIT_RECORD)


# The layout of `Event` in measure/cpp/sequence.hpp. A free repeats its block's bytes and stream.
EVENT = np.dtype([("action", "i2"), ("stream", "i2"), ("block", "i4"), ("bytes", "i8")])


@dataclass(frozen=True)
class Sequence:
    events: np.ndarray[Any, Any]

    @classmethod
    def load(cls, path: Path, *, with_work: bool = False) -> "Sequence":
        events = np.load(path, mmap_mode="r")
        if with_work:
            return cls(events)
        actions = events["action"]
        return cls(events[(actions < Action.WORK) | (actions >= Action.RECORD_STREAM)])

    def save(self, path: Path) -> None:
        unfinished = path.with_suffix(".unfinished.npy")
        np.save(unfinished, self.events)
        unfinished.replace(path)

    @property
    def block_count(self) -> int:
        return int(self.events["block"][self.events["action"] < Action.WORK].max()) + 1

    @property
    def stream_count(self) -> int:
        return int(self.events["stream"].max()) + 1

    @property
    def step_ends(self) -> np.ndarray[Any, Any]:
        return np.flatnonzero(self.where(Action.END_STEP))

    def where(self, *actions: Action) -> np.ndarray[Any, Any]:
        return np.isin(self.events["action"], actions)

    def first(self, steps: int) -> "Sequence":
        return Sequence(self.events[: self.step_ends[steps - 1] + 1])

    def repeated(self, period: int, steps: int) -> "Sequence":
        """Repeats the last `period` steps until there are `steps`. Pair the records afterwards."""
        events, ends = self.events.copy(), self.step_ends
        of_blocks = self.where(*_ALLOCATIONS, *_FREES, Action.RECORD_STREAM)
        records, of_records = self.where(Action.RECORD), self.where(Action.RECORD, *_WAITS)
        # Numbered without gaps, the next turn's blocks and records lie a fixed distance on.
        rank = {number: index for index, number in enumerate(events["block"][records].tolist())}
        unheard_of = -(1 << 30)
        numbers = events["block"][of_records].tolist()
        events["block"][of_records] = [rank.get(number, unheard_of) for number in numbers]
        last = slice(ends[-period - 1] + 1, None)
        distance = of_blocks[last] * self.where(*_ALLOCATIONS)[last].sum()
        distance += of_records[last] * records[last].sum()
        turns = [events]
        for turn in range(1, (steps - len(ends) + period - 1) // period + 1):
            turns.append(events[last].copy())
            turns[-1]["block"] += turn * distance
        whole = Sequence(np.concatenate(turns)).first(steps)
        blocks, frees = (whole.events[whole.where(*kind)] for kind in (_ALLOCATIONS, _FREES))
        ends_live = whole.live_bytes()[whole.step_ends]
        if (
            ends_live[-1] != ends_live[-1 - period]
            or len(np.unique(frees["block"])) < len(frees)
            or (blocks["bytes"][frees["block"]] != frees["bytes"]).any()
        ):
            raise ValueError(f"the program's steps do not repeat with a period of {period}")
        return whole

    def with_records_paired(self) -> "Sequence":
        """Drops the records that nothing waits for, the recording allocator's own among them."""
        events = self.events.copy()
        numbers = events["block"]
        records = events["action"] == Action.RECORD
        waits = self.where(*_WAITS)
        paired = np.isin(numbers, np.intersect1d(numbers[records], numbers[waits]))
        backwards = np.flatnonzero(waits)[::-1]
        events["bytes"][backwards[np.unique(numbers[backwards], return_index=True)[1]]] = 1
        return Sequence(events[paired | ~(records | waits)])

    def live_bytes(self) -> np.ndarray[Any, Any]:
        """Requested bytes that are live after each event."""
        frees = self.where(*_FREES)
        sizes = np.where(self.events["action"] < Action.WORK, self.events["bytes"], 0)
        return np.cumsum(np.where(frees, -sizes, sizes))

    def peak_live_bytes_by_step(self) -> list[int]:
        return [int(step.max()) for step in np.split(self.live_bytes(), self.step_ends + 1)[:-1]]

    def pairs(self, after_step: int) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
        """Where tensors are allocated after that many steps, and where the same ones are freed."""
        actions, blocks = self.events["action"], self.events["block"]
        start = self.step_ends[after_step - 1]
        allocated_at = np.zeros(self.block_count, dtype=np.int64)
        allocations = np.flatnonzero(actions == Action.ALLOCATE)
        allocated_at[blocks[allocations]] = allocations
        frees = np.flatnonzero(actions == Action.FREE)
        frees = frees[allocated_at[blocks[frees]] > start]
        return allocated_at[blocks[frees]], frees
