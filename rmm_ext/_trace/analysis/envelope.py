"""A device's lowest and highest live bytes in each stretch of allocations. Older ones are longer.

Progress is counted in allocations and not in time, since a job may compile or wait for minutes.
"""

import numpy as np
import numpy.typing as npt

from rmm_ext._trace.analysis.blocks import Indices
from rmm_ext._trace.analysis.timeline import Points, first_highest
from rmm_ext._trace.format.events import STRETCH, Stretches, joined

Numbers = npt.NDArray[np.int64]

_RESOLUTION = 64  # a stretch is at most 1/64 as long as the number of allocations since it


def live(totals: npt.NDArray[np.void]) -> Numbers:
    total: Numbers = totals["torch"] + totals["other"]
    return total


def length(envelope: Stretches) -> int:
    return int(envelope["end"][-1]) if len(envelope) else 0


def extended(envelope: Stretches, points: Points, blocks: Numbers, after: Indices) -> Stretches:
    """`points` and `blocks` are the totals after each event, and `after` indexes allocations."""
    if not len(after):
        return envelope
    first, total = length(envelope), length(envelope) + len(after)
    starts = _groups(np.arange(first, total), total)
    added = np.zeros(len(starts), STRETCH)
    added["start"], added["end"] = first + starts, np.append(first + starts[1:], total)
    totals = live(points)
    for side, sign, at in (("low", -1, after - 1), ("high", 1, after)):
        chosen = first_highest(sign * totals[at], starts)
        added[side]["allocation"], added[side]["blocks"] = first + chosen, blocks[at[chosen]]
        for name in ("time", "torch", "other", "held"):
            added[side][name] = points[name][at[chosen]]
        added[side]["time"] = points["time"][after[chosen]]
    return thinned(joined(envelope, added))


def thinned(envelope: Stretches) -> Stretches:
    starts = _groups(envelope["start"], length(envelope))
    merged = envelope[starts]
    merged["end"] = np.append(merged["start"][1:], length(envelope))
    merged["low"] = envelope["low"][first_highest(-live(envelope["low"]), starts)]
    merged["high"] = envelope["high"][first_highest(live(envelope["high"]), starts)]
    return merged


def _groups(positions: Numbers, total: int) -> Indices:
    """Where each stretch starts. They are powers of two long and aligned, so they merge whole."""
    shift = np.maximum(np.frexp((total - positions) // _RESOLUTION)[1] - 1, 0)
    return np.flatnonzero(np.diff(positions >> shift << shift, prepend=-1))
