"""Reads a recording again, for details at points that the first reading has chosen."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rmm_ext._trace.analysis import attribution
from rmm_ext._trace.analysis.blocks import DeviceBatch, device_batches
from rmm_ext._trace.analysis.envelope import Numbers
from rmm_ext._trace.format.events import Events


@dataclass
class LiveQuery:
    """Asks which stacks hold the live blocks just before an allocation, or just after it."""

    allocation: int
    after: bool = False
    made_between: tuple[int, int] | None = None  # counts only blocks made between these times
    found: attribution.Attribution = field(default_factory=dict)


@dataclass
class CallerQuery:
    """Counts, from allocation `start` on, how often each caller takes over from another."""

    start: int
    caller_ids: Numbers  # by origin
    entries: Counter[int] = field(default_factory=Counter)
    sizes: set[int] = field(default_factory=set)  # a single one if all blocks are alike
    latest: int = -1


@dataclass
class Queries:
    """The queries about one device."""

    next_allocation: int
    live: Sequence[LiveQuery]
    callers: Sequence[CallerQuery] = ()

    @property
    def are_answered(self) -> bool:
        return all(query.allocation < self.next_allocation for query in self.live)


def answer(batches: Iterator[Events], devices: dict[int, Queries]) -> None:
    unanswered = {device: queries for device, queries in devices.items() if queries.live}
    for matched in device_batches(batches) if unanswered else ():
        if queries := unanswered.get(matched.device):
            _answer_from(matched, queries)
            if queries.are_answered:
                del unanswered[matched.device]
        if not unanswered:
            return
        del matched  # to free it before the next batch is read


def _answer_from(matched: DeviceBatch, queries: Queries) -> None:
    allocations, first = matched.allocations, queries.next_allocation
    queries.next_allocation += len(allocations)
    for query in queries.live:
        if first <= query.allocation < queries.next_allocation:
            blocks = matched.live_after(
                int(allocations[query.allocation - first]) - (not query.after)
            )
            if query.made_between:
                times = matched.history["time"][blocks]
                blocks = blocks[(query.made_between[0] <= times) & (times <= query.made_between[1])]
            query.found = attribution.of_blocks(matched.history, blocks)
    end = max(query.allocation for query in queries.live) + 1
    for callers in queries.callers:
        chosen = allocations[max(callers.start - first, 0) : max(end - first, 0)]
        chosen = chosen[matched.events["weight"][chosen] > 0]
        caller_ids = np.append(callers.latest, callers.caller_ids[matched.events["origin"][chosen]])
        callers.entries.update(caller_ids[1:][np.diff(caller_ids) != 0].tolist())
        callers.latest = int(caller_ids[-1])
        callers.sizes.update(np.unique(matched.events["bytes"][chosen])[:2].tolist())
