"""Turns the requests of one step into those of the steps that would follow it."""

from array import array
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

FREE, TRIM = -1, -2
# Each row has a block, its bytes or FREE or TRIM, its stream, and whether a forward or backward
# pass made it.
Requests = npt.NDArray[np.int64]


def numbered(requests: Requests) -> Requests:
    """Names each block by the row that allocates it, in place of its address.

    A block whose free is missing is freed when its address is given out again.
    """
    rows = array("q")
    live: dict[int, int] = {}
    for address, size, stream, is_of_pass in each(requests):
        if size != TRIM and address in live:
            rows.extend((live.pop(address), FREE, stream, False))
        if size >= 0:
            live[address] = len(rows) // 4
        if size != FREE:
            rows.extend((len(rows) // 4, size, stream, is_of_pass))
    return np.frombuffer(rows, np.int64).reshape(-1, 4)


def repeated(requests: Requests, start: int, turns: int) -> Requests:
    """`numbered` requests, followed by those from `start` on, `turns` more times.

    A block that outlives the step is freed where the step frees an older one of its size. If there
    is none, a pass's blocks are freed between steps, as by `zero_grad()`, and any other block is
    made once and stays, as weights do.
    """
    step, shift = requests[start:].copy(), len(requests) - start
    is_free = step[:, 1] == FREE
    outlives = (step[:, 1] >= 0) & ~np.isin(step[:, 0], step[is_free, 0])
    frees_older = is_free & (step[:, 0] < start)
    by_size = defaultdict(list)
    # Taken from the end: the earliest first, and those of a pass last.
    for row in sorted(np.flatnonzero(outlives)[::-1].tolist(), key=lambda row: -step[row, 3]):
        by_size[int(step[row, 1])].append(row)
    recurs = ~(outlives | frees_older)
    for row in np.flatnonzero(frees_older).tolist():
        if successors := by_size[int(requests[step[row, 0], 1])]:
            successor = successors.pop()
            step[row, 0] = step[successor, 0] - shift  # the same block of the turn before
            recurs[[row, successor]] = True
    is_dropped = outlives & ~recurs & (step[:, 3] != 0)
    drops = step[is_dropped] - (shift, 0, 0, 0)
    drops[:, 1] = FREE
    step = np.concatenate([drops, step[recurs | is_dropped]])
    later = [step + np.array([turn * shift, 0, 0, 0]) for turn in range(1, turns + 1)]
    return np.concatenate([requests, *later])


def each(requests: Requests) -> Iterator[list[int]]:
    for part in np.array_split(requests, len(requests) // 65536 + 1):
        yield from part.tolist()
