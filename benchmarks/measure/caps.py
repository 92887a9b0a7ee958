"""Finds the smallest cap under which a workload completes."""

import bisect
import math
from collections.abc import Callable
from typing import TypeVar

from benchmarks.machine import PAGE

Result = TypeVar("Result")


def ladder(live_bytes: int) -> list[int]:
    """Caps to try, the same for every allocator: each spares a page or a twentieth more."""
    base = math.ceil(live_bytes / PAGE)
    spare = [0]
    while spare[-1] < base + 64:
        spare.append(max(spare[-1] + 1, spare[-1] * 21 // 20))
    return [(base + pages) * PAGE for pages in spare]


def smallest(
    caps: list[int], attempt: Callable[[int], Result | None], guess: int | None = None
) -> Result | None:
    """The result under the first cap where `attempt` gives one.

    It bisects. Given a guess, it first strides away from there, so a right one costs two tries.
    """
    low, high, best = 0, len(caps), None
    near = None if guess is None else min(bisect.bisect_left(caps, guess), high - 1)
    stride = 1
    while low < high:
        if near is not None and not low <= near < high:
            near = None
        middle = (low + high) // 2 if near is None else near
        if (result := attempt(caps[middle])) is None:
            low = middle + 1
        else:
            best, high = result, middle
        if near is not None:
            near += stride if result is None else -stride
            stride *= 2
    return best
