"""Finds lasting growth and spikes in an envelope, from totals alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rmm_ext._trace.analysis.envelope import Numbers, length, live
from rmm_ext._trace.format.events import Stretches

_LEAST_BYTES = 1 << 20  # smaller growth is harmless, as when a job keeps each step's loss
_LEAST_SHARE_OF_PEAK = 0.001
_NOTABLE_SHARE = 0.05  # of the final level, which an ended growth must add in its second half
_LEAST_ALLOCATIONS = 8
_SPIKE = 1.5  # times the usual peak; batches of changing shapes stay below
_FAILED_SPIKE = 1.1  # lower, since a failed request cuts the spike short


class Totals(NamedTuple):
    allocation: int
    time: int
    torch: int
    other: int
    held: int
    blocks: int

    @property
    def bytes(self) -> int:
        return self.torch + self.other


@dataclass(frozen=True)
class Growth:
    """A steady rise of the baseline, the level to which live bytes return after each step."""

    start: Totals
    middle: Totals
    end: Totals
    top: Totals  # the peak of its last part
    usual: Totals  # the median of the peaks of its last three parts
    amplitude: int  # the least that live bytes fall back within a part; 0 without steps
    outgrows_steps: bool  # far more blocks are live than in any step before it

    @property
    def bytes(self) -> int:
        return self.end.bytes - self.start.bytes

    def explains(self, demand: int) -> bool:
        return demand < _SPIKE * (self.usual.bytes + self.bytes)


def find_growth(envelope: Stretches, *, failed: bool) -> Growth | None:
    """The longest growth that lasts to the end. Each window is judged in equal parts."""
    for until in _possible_ends(envelope):
        before = envelope[:until]
        window = length(before) * 15 // 16
        while window >= max(_LEAST_ALLOCATIONS, 8 * (length(envelope) - length(before))):
            for parts in (8, 4):  # a part has to be longer than a step
                if not (growth := _growth(before, window, parts, failed=failed)):
                    continue
                if not _is_periodic(before, growth, window // parts):
                    return growth
                if not failed:  # a shorter window would mistake a record-size batch for growth
                    return None
            window = window * 3 // 4
    return None


def find_ended_growth(envelope: Stretches) -> Growth | None:
    """Growth that took much of the run and then stopped, as a leak does once evaluation begins."""
    lows = live(envelope["low"])
    for sixteenths in (15, 14, 12, 10, 8):
        until = int(np.searchsorted(envelope["end"], length(envelope) * sixteenths // 16))
        if not until:
            return None
        level = np.median(lows[until:])
        middle = np.searchsorted(envelope["end"], envelope["end"][until - 1] // 2)
        if level - lows[middle:until].min(initial=level) < _NOTABLE_SHARE * level:
            continue
        growth = find_growth(envelope[:until], failed=False)
        if growth and growth.amplitude and growth.end.bytes <= level:
            return growth
    return None


def usual_peak(envelope: Stretches, demand: int, *, failed: bool) -> Totals | None:
    """The peak of an ordinary step, if the job has steps and `demand` is a spike beside them."""
    if len(envelope) < _LEAST_ALLOCATIONS:
        return None
    lows, highs = live(envelope["low"]), live(envelope["high"])
    for parts in (16, 8, 4):
        if (
            starts := _part_starts(envelope, length(envelope) - int(envelope["start"][0]), parts)
        ) is None:
            continue
        baselines = np.minimum.reduceat(lows, starts)
        tops = np.maximum.reduceat(highs, starts)
        usual = int(np.sort(tops)[parts * 3 // 4 - 1])
        baseline = int(np.median(baselines))
        if (abs(baselines - baseline) <= (usual - baseline) / 4).mean() < 0.75:
            continue
        if demand < max(usual * (_FAILED_SPIKE if failed else _SPIKE), usual + _LEAST_BYTES):
            return None
        if _count_steps(lows, highs, baseline, usual) >= 2:  # one pass is not yet a usual step
            return Totals(*envelope["high"][np.argmax(highs == usual)].item())
    return None


def _count_steps(lows: Numbers, highs: Numbers, baseline: int, peak: int) -> int:
    """How often live bytes get half-way to the peak, and then come back to near the baseline."""
    shares = (np.column_stack([lows, highs]).ravel() - baseline) / max(peak - baseline, 1)
    is_up = shares[(shares >= 0.5) | (shares <= 0.25)] >= 0.5
    return int((is_up[:-1] & ~is_up[1:]).sum())


def _possible_ends(envelope: Stretches) -> Iterator[int]:
    """The end, and the highest baseline if the job freed much of its memory after that."""
    if not len(envelope):
        return
    yield len(envelope)
    lows = live(envelope["low"])
    highest = _last_lowest(-lows)
    if lows[highest:].min() < lows[highest] * 0.75:
        yield highest + 1


def _part_starts(envelope: Stretches, window: int, parts: int) -> Numbers | None:
    """Splits the last `window` allocations into equal parts. None if stretches are too long."""
    bounds = length(envelope) - window + np.arange(parts) * window // parts
    starts = np.searchsorted(envelope["end"], bounds, side="right")
    return starts if np.diff(starts).all() else None


def _growth(envelope: Stretches, window: int, parts: int, *, failed: bool) -> Growth | None:
    if (starts := _part_starts(envelope, window, parts)) is None:
        return None
    lows, highs = live(envelope["low"]), live(envelope["high"])
    baseline = np.minimum.accumulate(lows[::-1])[::-1]
    first, last = int(starts[0]), int(starts[-1])
    rise = int(baseline[last] - baseline[first])
    if (
        rise < max(_LEAST_BYTES, _LEAST_SHARE_OF_PEAK * highs[first:].max())
        or not _is_steady(np.diff(baseline[starts]))
        or _has_stopped(envelope[first:], (baseline[first:] - baseline[first]) * 64 // rise)
        or _is_slowing(envelope, baseline, last)
    ):
        return None

    start, middle, end = (
        Totals(*envelope["low"][at + _last_lowest(lows[at:])].item())
        for at in starts[[0, parts // 2 - 1, -1]]
    )
    tops = np.maximum.reduceat(highs, starts)
    # If the number of blocks is level, one block may be growing, or only the batch size.
    may_be_batches = rise < tops[-1] / 10 or tops[-1] - tops[0] > 2.5 * rise
    if end.blocks - start.blocks < 3 and may_be_batches and not failed:
        return None
    # A few small blocks that appear late are more likely the last entries of a cache.
    is_slight = rise < tops[-1] / 10 and end.blocks - start.blocks < _LEAST_ALLOCATIONS
    if is_slight and start.allocation > length(envelope) // 4 and not failed:
        return None
    counts = envelope["high"]["blocks"]
    most_before = int(counts[:first].max(initial=0))
    step_blocks = most_before - start.blocks
    return Growth(
        start,
        middle,
        end,
        top=Totals(*envelope["high"][last + highs[last:].argmax()].item()),
        usual=Totals(*envelope["high"][_last_lowest(abs(highs - np.sort(tops[-3:])[1]))].item()),
        amplitude=int(np.maximum.reduceat(highs[:-1] - baseline[1:], starts[:-1]).min()),
        outgrows_steps=start.allocation > 3 * most_before
        and counts[last:].max() > most_before + max(step_blocks, _LEAST_ALLOCATIONS),
    )


def _is_steady(rises: Numbers) -> bool:
    """Whether all parts rise alike. Warm-up and an optimiser's state come in a step or two."""
    if len(rises) > 3:
        rises = rises[1:] + rises[:-1]  # what grows once an epoch may skip a part
    return bool(rises.min() >= 0.4 * rises.mean())


def _has_stopped(envelope: Stretches, levels: Numbers) -> bool:
    """Whether the baseline stays flat far longer near the end, as it does once a cache is full."""
    start, end = int(envelope["start"][0]), length(envelope)
    changes = np.append(envelope["start"][np.flatnonzero(np.diff(levels, prepend=-1))], end)
    plateaus, is_late = np.diff(changes), changes[1:] > end - (end - start) // 4
    return bool(plateaus[is_late].max(initial=0) > 2.5 * plateaus[~is_late].max(initial=1))


def _is_slowing(envelope: Stretches, baseline: Numbers, last: int) -> bool:
    """Whether the whole run's growth keeps slowing, as that of a cache with ever fewer misses."""
    places = np.searchsorted(
        envelope["end"], np.arange(1, 8, 2) * length(envelope) // 8, side="right"
    )
    early, middle, late = np.diff(baseline[places]).tolist()
    return bool(
        early > 1.5 * middle > 2.25 * late and baseline[last] - baseline[places[-1]] <= late
    )


def _is_periodic(envelope: Stretches, growth: Growth, part: int) -> bool:
    """Whether live bytes rose this far before and fell again, as they do each step or epoch."""
    before = envelope[envelope["end"] <= growth.start.allocation]
    level = growth.end.bytes - growth.bytes // 2
    if length(before) < length(envelope) // 4:
        return False
    is_coarse = before["end"] - before["start"] > part
    is_above = np.where(is_coarse, live(before["high"]), live(before["low"])) > level
    edges = np.flatnonzero(np.diff(is_above, prepend=False, append=False))
    return bool((before["end"][edges[1::2] - 1] - before["start"][edges[::2]] >= part).any())


def _last_lowest(values: Numbers) -> int:
    return len(values) - 1 - int(values[::-1].argmin())
