"""Matches allocations with their frees, a batch of events at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from rmm_ext._trace.format import Kind
from rmm_ext._trace.format.events import EVENT, Events, joined

Indices = npt.NDArray[np.intp]


@dataclass(frozen=True)
class DeviceBatch:
    """One device's events. `history` has the `carried` blocks that were live, then the events."""

    device: int
    history: Events
    carried: int
    is_block: npt.NDArray[np.bool_]
    ended_by: Indices  # the next allocation or free at the same address, else `len(history)`

    @property
    def events(self) -> Events:
        return self.history[self.carried :]

    @property
    def allocations(self) -> Indices:
        return np.flatnonzero(self.events["kind"] == Kind.ALLOCATE)

    def live_after(self, event: int) -> Indices:
        past = self.carried + event + 1
        return np.flatnonzero(self.is_block[:past] & (self.ended_by[:past] >= past))


def device_batches(batches: Iterator[Events]) -> Iterator[DeviceBatch]:
    """Memory use is bounded by a batch and the live blocks, whatever the number of batches."""
    live: dict[int, Events] = {}  # by device; sorted by address, which keeps later sorts cheap
    for batch in batches:
        # Each batch copies all live blocks, so many live blocks call for larger batches.
        enough = sum(map(len, live.values())) // 3
        while len(batch) < enough and (more := next(batches, None)) is not None:
            batch = joined(batch, more)
        for device, events in _by_device(batch):
            history = joined(live.pop(device, np.empty(0, EVENT)), events)
            is_block = (history["kind"] == Kind.ALLOCATE) | (history["kind"] == Kind.LIVE)
            by_address, ended_by = _ends(history, is_block)
            yield DeviceBatch(device, history, len(history) - len(events), is_block, ended_by)
            still_live = is_block & (ended_by == len(history))
            live[device] = history.take(by_address[still_live[by_address]])
            del history, by_address, ended_by  # to free them before the next batch is read


def _by_device(events: Events) -> Iterator[tuple[int, Events]]:
    devices = events["device"]
    if (devices == devices[0]).all():
        yield int(devices[0]), events
        return
    order = np.argsort(devices, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(devices[order])) + 1):
        yield int(devices[indices[0]]), events.take(indices)


def _ends(history: Events, is_block: npt.NDArray[np.bool_]) -> tuple[Indices, Indices]:
    """The indices of allocations and frees, sorted by address, and `DeviceBatch.ended_by`."""
    order = np.flatnonzero(is_block | (history["kind"] == Kind.FREE))
    order = order[np.argsort(history["address"][order], kind="stable")]
    followed = np.diff(history["address"][order]) == 0
    ends = np.full(len(history), len(history))
    ends[order[:-1][followed]] = order[1:][followed]
    return order, ends
